"""Multiple choice: a record's options, the question that lists them, and the right one's letter."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any

from vlm_lens.data.questions.cells import as_text, is_blank, parse_nested, plain, whole
from vlm_lens.data.questions.fields import METADATA, OPTIONS, Record, way_out, words_of
from vlm_lens.errors import InputError

Options = dict[str, str]  # by letter

# The wording of LLaVA-1.5's evaluation, on which many later models were tuned.
INSTRUCTION = "Answer with the option's letter from the given choices directly."
_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
_INDEX = re.compile(r"-?\d{1,9}(\.0)?")  # pandas writes 1.0 in a column that has an empty cell
_LETTERED = re.compile(r"\(?([A-Z])[.):]\s*(.+)", re.DOTALL)


def read_options(record: Record) -> Options:
    """The options that aren't empty, from a list or from a column for each. Most records have none."""
    values = _listed(record) or _in_columns(record)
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
    patterns = (rf"\b{letter}[.):]\s*{re.escape(text)}" for letter, text in options.items())
    if not all(text in question for text in options.values()) or not all(
        re.search(p, question) for p in patterns
    ):
        lines += [f"{letter}. {text}" for letter, text in options.items()]
        lines += [INSTRUCTION] if instruct else []
    return "\n".join(lines)


def right_letter(record: Record, answer: Any, options: Options) -> str:
    """The letter for an `answer` that is a letter, an index from 0 or an option's text. Other text stays."""
    key = record.spelling("answer")
    text = str(whole(answer)).strip()
    if (found := _LETTER.fullmatch(text)) and found[1].upper() in options and text not in _lower(options):
        return found[1].upper()
    if (found := _LETTERED.fullmatch(text)) and options.get(found[1]) == found[2]:
        return found[1]
    by_text = letter_of_text(text, options)
    is_number = _INDEX.fullmatch(text)
    if is_number and not isinstance(answer, str) and _lists_texts(record):
        return letter_of_index(text, options, key)
    if by_text and _at(text, options) not in (None, by_text):
        raise InputError(
            f"The {key!r} {text} could be an option's text or its index. Say which, with "
            f"{way_out(key, 'answer_text')} or {way_out(key, 'answer_index')}."
        )
    if by_text is None and (is_number or re.fullmatch("[A-Z]", text)):
        return letter_of_index(text, options, key)
    return by_text or str(answer)


def letter_of_text(text: str, options: Options) -> str | None:
    return next((letter for letter, option in options.items() if option.strip() == text.strip()), None)


def letter_of_index(text: str, options: Options, key: str) -> str:
    if (letter := _at(text, options)) is None:
        raise InputError(
            f"The {key!r} {text!r:.60} is none of the options {', '.join(options)}. An index counts from 0. "
            f"To leave the answers out, give {way_out(key, METADATA)}."
        )
    return letter


def _at(text: str, options: Options) -> str | None:
    """The letter of the option that `text` is the index of, if there is one."""
    index = int(float(text)) if _INDEX.fullmatch(text) else None
    return next((letter for letter in options if LETTERS.index(letter) == index), None)


def _lower(options: Options) -> list[str]:
    """Options such as "a" and "c" name parts of a figure, and an answer in that case means their text."""
    return [text for text in options.values() if text.islower()]


def _lists_texts(record: Record) -> bool:
    """A number beside a list of texts is of another type than they are, so it is an index."""
    values = _listed(record)
    return bool(values) and all(isinstance(value, str) for value in values)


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


def _in_columns(record: Record) -> list[Any]:
    if "A" in record and "B" in record:
        names = list(takewhile(record.__contains__, LETTERS))
    else:
        first = 0 if "option_0" in record else 1
        names = list(takewhile(record.__contains__, (f"option_{n}" for n in range(first, 100))))
    values = [whole(record.get(name)) for name in names]
    are_variables = names[:1] == ["A"] and record.spelling("A") == "a" and not isinstance(values[0], str)
    return values if len(values) > 1 and not are_variables else []
