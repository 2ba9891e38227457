"""Words as vocabulary items."""

from __future__ import annotations

from typing import Any, NamedTuple

from vlm_lens.adapters.vocabulary import token_text as token_text
from vlm_lens.errors import InputError


class Spelling(NamedTuple):
    """One way to write a word in tokens. Its score, a logit or a log-probability, is the mean of theirs.

    A mean keeps long words comparable with short ones, and one common token can't raise it far. It is also the
    score of the tokens' mean unembedding, so a spelling has a direction and a detector, as one token has.
    """

    ids: tuple[int, ...]
    text: str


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
