"""Vocabulary items as text, and a run of them as words."""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

# Scripts that put no space between words, as their characters' Unicode names begin.
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Word(NamedTuple):
    """Its text, with any space before it, and the places of its first and last token.

    Tokens of white space alone before it aren't among its tokens, since they say nothing of the word.
    """

    text: str
    first: int
    last: int


def token_text(tokenizer: Any, ids: Iterable[Any]) -> list[str]:
    r"""Each item with its leading space. Stray bytes read as \xNN, and control characters as escapes.

    The text is otherwise as the vocabulary has it, so pages, plots and tables must still escape it.
    """
    pieces = (piece.decode("utf-8", errors="backslashreplace") for piece in _token_bytes(tokenizer, ids))
    return ["".join(map(_visible, piece)) for piece in pieces]


def split_words(tokenizer: Any, ids: Sequence[int]) -> list[Word]:
    """The words of a reply, without special tokens. No token or character is ever cut.

    Punctuation stands alone, and so does each token of a script that has no spaces.
    """
    words: list[Word] = []
    for piece in _whole_characters(tokenizer, ids):
        if words and words[-1].last + 1 == piece.first and _continues(words[-1].text, piece.text):
            first = piece.first if words[-1].text.isspace() else words[-1].first
            words[-1] = Word(words[-1].text + piece.text, first, piece.last)
        else:
            words.append(piece)
    return words


def _whole_characters(tokenizer: Any, ids: Sequence[int]) -> Iterator[Word]:
    """The tokens, joined wherever a character's bytes lie in several."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    shown = [place for place, number in enumerate(ids) if not (number in added and added[number].special)]
    text = ""
    first = None
    for place, piece in zip(shown, _token_bytes(tokenizer, [ids[place] for place in shown]), strict=True):
        first = place if first is None else first
        text += decoder.decode(piece, final=place == shown[-1])
        if text and not decoder.getstate()[0]:
            yield Word(text, first, place)
            text = ""
            first = None


def _continues(word: str, piece: str) -> bool:
    return word.isspace() or (_is_spaced_letter(word[-1]) and _is_spaced_letter(piece[0]))


def _is_spaced_letter(character: str) -> bool:
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and not unicodedata.name(character, "").startswith(UNSPACED)


def _token_bytes(tokenizer: Any, ids: Iterable[Any]) -> Iterator[bytes]:
    special = getattr(tokenizer, "added_tokens_decoder", {})
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = "ByteLevel" in repr(getattr(backend, "decoder", None))
    for number in map(int, ids):
        piece = tokenizer.convert_ids_to_tokens(number) if number >= 0 else ""
        if piece is None:  # heads are often padded beyond the tokenizer
            yield f"<id {number}>".encode()
        elif number not in special or re.fullmatch("▁+|<0x..>", piece):
            yield _bytes(piece, byte_level)
        else:
            yield piece.encode()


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
