"""Vocabulary items as text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

from vlm_lens.errors import InputError


def token_text(tokenizer: Any, ids: Iterable[Any]) -> list[str]:
    r"""Each item with its leading space. Stray bytes read as \xNN, and control characters as escapes.

    The text is otherwise as the vocabulary has it, so pages, plots and tables must still escape it.
    """
    special = getattr(tokenizer, "added_tokens_decoder", {})
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = "ByteLevel" in repr(getattr(backend, "decoder", None))
    texts = []
    for number in map(int, ids):
        piece = tokenizer.convert_ids_to_tokens(number) if number >= 0 else ""
        if piece is None:  # heads are often padded beyond the tokenizer
            piece = f"<id {number}>"
        elif number not in special or re.fullmatch("▁+|<0x..>", piece):
            piece = _bytes(piece, byte_level).decode("utf-8", errors="backslashreplace")
        texts.append("".join(map(_visible, piece)))
    return texts


def word_ids(tokenizer: Any, word: str) -> list[int]:
    """The items that spell a word, with or without a space before it and a capital; else its first piece."""
    if not isinstance(word, str) or not (bare := word.strip()):
        raise InputError(f"A word must be text that isn't blank, but got {word!r}.")
    forms = [space + form for form in (bare, bare.lower(), bare.capitalize()) for space in (" ", "")]
    pieces = [tokenizer.encode(form, add_special_tokens=False) for form in forms]
    whole = [ids[0] for ids in pieces if len(ids) == 1 and ids[0] != tokenizer.unk_token_id]
    if whole:
        return list(dict.fromkeys(whole))
    first = [number for number in pieces[0] if token_text(tokenizer, [number])[0].strip()]
    if not first:
        raise InputError(f"This model's vocabulary can't spell {word!r}. Choose another word.")
    return first[:1]


def _bytes(piece: str, byte_level: bool) -> bytes:
    if byte_level and all(character in _alphabet() for character in piece):
        return bytes(_alphabet()[character] for character in piece)
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


@cache
def _alphabet() -> dict[str, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the others as code points from 256."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _visible(character: str) -> str:
    hidden = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return character.encode("unicode_escape").decode() if hidden else character
