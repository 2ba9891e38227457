"""Multiple choice: a record's options, the question that lists them, and the right one's letter."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from vlm_lens.data.questions.fields import (
    METADATA,
    OPTIONS,
    Record,
    as_text,
    is_blank,
    parse_nested,
    plain,
    way_out,
    whole,
    words_of,
)
from vlm_lens.errors import InputError

Options = dict[str, str]  # by letter

# The wording of LLaVA-1.5's evaluation, on which many later models were tuned.
INSTRUCTION = "Answer with the option's letter from the given choices directly."
_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
_INDEX = re.compile(r"-?\d{1,9}(\.0)?")  # pandas writes 1.0 in a column that has an empty cell
_LETTERED = re.compile(r"\(?([A-Z])[.):]\s*(.+)", re.DOTALL)


def read_options(record: Record) -> Options:
    """The options that aren't empty, from a list or from a column for each. Most records have none."""
    values = _listed(record) or [whole(record.get(name)) for name in _option_columns(record)]
    if len(values) > len(LETTERS):
        raise InputError(f"A record has {len(values)} options, and there are only {len(LETTERS)} letters.")
    texts = [None if is_blank(value) else as_text(value, "option") for value in map(plain, values)]
    options = {letter: text for letter, text in zip(LETTERS, texts, strict=False) if text is not None}
    unlettered = {
        letter: found[2]
        for letter, text in options.items()
        if (found := _LETTERED.fullmatch(text)) and found[1] == letter
    }
    return unlettered if len(unlettered) == len(options) else options


def with_options(question: str, options: Options, hint: str | None, instruct: bool) -> str:
    """The hint, the question, a line for each option and the instruction, less what the question has."""
    lines = [question] if not hint or hint in question else [hint, question]
    is_listed = all(
        text in question and re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question)
        for letter, text in options.items()
    )
    if not is_listed:
        lines += [f"{letter}. {text}" for letter, text in options.items()]
        lines += [INSTRUCTION] if instruct else []
    return "\n".join(lines)


def right_letter(record: Record, name: str, answer: Any, options: Options) -> str:
    """The letter of the one option that `answer` can mean. `name` is its field's, which may say how to read it."""
    key = record.spelling(name)
    text = str(whole(answer)).strip()
    first = int(_option_columns(record)[:1] == ["option_1"] and not _listed(record))
    by_text = _find_text(text, options)
    by_index = _find_index(text, options, first)
    if name == "answer_text":
        letter = by_text
    elif name == "answer_index":
        letter = by_index
    elif by_text and by_index and by_text != by_index:
        raise InputError(
            f"The {key!r} {text} could be an option's text or its index. Say which, with "
            f"{way_out(key, 'answer_text')} or {way_out(key, 'answer_index')}."
        )
    else:
        letter = _find_letter(text, options) or by_text or by_index
    if letter is None:
        raise InputError(
            f"The {key!r} {text!r:.60} is none of the options {', '.join(options)}. Give its letter, its text, "
            f"or its index from {first}. To leave the answers out, give {way_out(key, METADATA)}."
        )
    return letter


def _find_letter(text: str, options: Options) -> str | None:
    """For "B", "(b)" or "B. drum". Options such as "a" and "c" name parts of a figure, and are no letters."""
    if (found := _LETTERED.fullmatch(text)) and options.get(found[1]) == found[2]:
        return found[1]
    names_a_part = text.islower() and text in options.values()
    if (found := _LETTER.fullmatch(text)) and found[1].upper() in options and not names_a_part:
        return found[1].upper()
    return None


def _find_text(text: str, options: Options) -> str | None:
    """The option that reads so, or else the only one that does but for letter case and a full stop."""
    exact = [letter for letter, option in options.items() if option.strip() == text]
    close = [letter for letter, option in options.items() if _fold(option) == _fold(text)]
    if exact:
        return exact[0]
    return close[0] if len(close) == 1 else None


def _fold(text: str) -> str:
    return text.strip().casefold().removesuffix(".").removesuffix(".0")


def _find_index(text: str, options: Options, first: int) -> str | None:
    index = int(float(text)) if _INDEX.fullmatch(text) else None
    return next((letter for letter in options if first + LETTERS.index(letter) == index), None)


def _listed(record: Record) -> list[Any]:
    name = next((name for name in OPTIONS if not is_blank(record.get(name))), None)
    if name is None:
        return []
    written = record.get(name)
    value = parse_nested(written)
    if isinstance(value, Mapping) and all(_LETTER.fullmatch(str(key)) for key in value):
        by_letter = {words_of(key)[0].upper(): option for key, option in value.items()}
        return [by_letter.get(letter) for letter in LETTERS]
    if getattr(value, "ndim", 0) == 1:
        value = value.tolist()
    # NumPy prints a list without commas, and Python would read that as one joined text.
    if not isinstance(value, list | tuple) or (isinstance(written, str) and len(value) == 1):
        key = record.spelling(name)
        raise InputError(
            f'A record\'s {key!r} is a list such as ["kite", "drum"], but got {written!r:.80}. If these '
            f"aren't the question's options, give {way_out(key, METADATA)}."
        )
    return list(value)


def _option_columns(record: Record) -> list[str]:
    """Our names for the columns that each hold one option, in order."""
    first = 0 if "option_0" in record else 1
    for series in (LETTERS, (f"option_{number}" for number in range(first, 100))):
        names = list(takewhile(record.__contains__, series))
        if len(names) > 1:
            is_variable = re.fullmatch(r"a\d?", record.spelling(names[0]))  # as in a = 1, b = 2
            return [] if is_variable and not isinstance(record.get(names[0]), str) else names
    return []
