"""Vocabulary items as text, and words as vocabulary items."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from vlm_lens.errors import InputError


class Spelling(NamedTuple):
    """One way to write a word in tokens. Its score, a logit or a log-probability, is the mean of theirs.

    A mean keeps long words comparable with short ones, and one common token can't raise it far. It is also the
    score of the tokens' mean unembedding, so a spelling has a direction and a detector, as one token has.
    """

    ids: tuple[int, ...]
    text: str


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


def spell(tokenizer: Any, word: str) -> list[Spelling]:
    """A word's or phrase's spellings in the fewest tokens, with or without a space before it and a capital."""
    if not isinstance(word, str) or not (bare := " ".join(word.split())):
        raise InputError(f"A word must be text that isn't blank, but got {word!r}.")
    forms = [space + form for form in (bare, bare.lower(), bare.capitalize()) for space in (" ", "")]
    encoded = {form: tokenizer.encode(form, add_special_tokens=False) for form in forms}
    every = [number for ids in encoded.values() for number in ids]
    texts = dict(zip(every, token_text(tokenizer, every), strict=True))
    found: dict[tuple[int, ...], str] = {}
    for form, numbers in encoded.items():
        # A space that is a token of its own says nothing of the word.
        ids = tuple(number for number in numbers if texts[number].strip())
        if ids and tokenizer.unk_token_id not in ids:
            found.setdefault(ids, texts[ids[0]] if len(ids) == 1 else form)
    if not found:
        raise InputError(f"This model's vocabulary can't spell {word!r}. Choose another word.")
    fewest = min(map(len, found))
    return [Spelling(ids, text) for ids, text in found.items() if len(ids) == fewest]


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
