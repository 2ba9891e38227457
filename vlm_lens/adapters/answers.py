"""Forced answers: as the token ids that follow a prompt, and as one or several spellings."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from vlm_lens.adapters.messages import require_characters
from vlm_lens.errors import InputError

Spelling = str | list[int]
OPENING = 40  # characters that are sure to hold an answer's first token
BEFORE_A_SPACE = ".,:;!?)"


def spellings(answer: Any) -> list[Spelling]:
    """Each way of writing the answer, as text or token ids. None and blank text give none."""
    if isinstance(answer, Tensor):  # of token ids, or of one
        answer = answer.reshape(-1).tolist() if answer.ndim < 2 else answer.tolist()
    if isinstance(answer, np.ndarray):
        answer = answer.tolist()
    if isinstance(answer, Mapping | set | bytes):
        raise InputError(f"An answer is text, token ids or a list of spellings, but got {answer!r:.80}.")
    if not isinstance(answer, list | tuple):
        text = "" if answer is None else str(answer).rstrip()
        require_characters(text, "The answer")
        return [text] if text else []
    ids = [int(item) for item in answer if _is_id(item)]
    if not ids:
        return [spelling for item in answer for spelling in spellings(item)]
    if len(ids) < len(answer):
        raise InputError(
            f"The answer {answer!r:.80} mixes token ids and spellings. Put ids in a list of their own."
        )
    return [ids]


def check_given(answer: Any) -> None:
    """Refuses a call's `answer=` that is malformed, or a bare number, which has two readings there."""
    if isinstance(answer, Integral):
        raise InputError(
            f"The answer {answer} could be text or a token's id. Write '{answer}' or [{answer}]."
        )
    spellings(answer)


def first_spelling(answer: Any) -> Spelling | None:
    """What is forced of a sample's own answer, outside a sweep."""
    return next(iter(spellings(answer)), None)


def as_text(spelling: Spelling, tokenizer: Any) -> str:
    return spelling if isinstance(spelling, str) else str(tokenizer.decode(spelling))


def spaced(answer: str, prompt: str, reply_space: str | None) -> str:
    """The answer with the space that belongs between it and the prompt, whether or not it came with one.

    Args:
        answer: The text to force.
        prompt: The templated prompt.
        reply_space: What the template puts before a reply, or None if the answer continues earlier words.
    """
    words = answer.lstrip(" ")
    if words[0].isspace() or not prompt or prompt[-1].isspace():
        return words
    if reply_space is not None:
        return reply_space + words
    starts_a_word = _is_spaced_letter(words[0]) and (
        _is_spaced_letter(prompt[-1]) or prompt[-1] in BEFORE_A_SPACE
    )
    return f" {words}" if starts_a_word else answer


def ids_after(prompt: str, text: str, tokenizer: Any) -> list[int]:
    """The tokens of `text` where it follows `prompt`, whose own tokens must stay as they are.

    Alone, a text may gain a space from the tokenizer. Where it would merge with the prompt's last token, which
    the model can't undo, it is tokenised as after a line break.
    """
    for context in (prompt, "\n", ""):
        before, whole = tokenizer([context, context + text], add_special_tokens=False)["input_ids"]
        if whole[: len(before)] == before:
            break
    return list(whole[len(before) :])


def other_cases(text: str) -> list[str]:
    """Ways in which a model might begin the same answer: with another case, or with or without a space."""
    words = text.strip()
    cases = dict.fromkeys([words, words.lower(), words[:1].upper() + words[1:], words.upper()])
    return [space + case for case in cases for space in ("", " ")]


def _is_id(item: Any) -> bool:
    if getattr(item, "ndim", None) == 0:
        item = item.item()
    return isinstance(item, Integral) and not isinstance(item, bool)


def _is_spaced_letter(character: str) -> bool:
    """Chinese and Japanese put no space between words."""
    return character.isalnum() and unicodedata.east_asian_width(character) not in ("W", "F")
