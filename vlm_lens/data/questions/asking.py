"""What a record asks, and its gold answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_lens.data.questions import choices
from vlm_lens.data.questions.conversations import Prompt, as_messages, rewrite_question, simplify, split_reply
from vlm_lens.data.questions.fields import (
    METADATA,
    QUESTION,
    Record,
    as_text,
    is_blank,
    parse_nested,
    way_out,
    words_of,
)
from vlm_lens.errors import InputError

SLOT = "{question}"  # in the call's prompt, where each sample's own question goes

_ASKING_WORD = re.compile(
    r"(qn?|ques(tion)?|prompt|quer(y|ie)|instruction|problem|text|input|conversation|message)s?\d*"
)
_DESCRIBING_WORD = re.compile(r"id|type|category|source|path|file|lang(uage)?")  # as in question_type
_QUESTION_MARK = re.compile(r"\?(?![^\s?]*=)|[\uff1f\u061f]")  # but not a URL's
# A full stop at the end, or three words after a capital or an interrogative.
_SENTENCE = re.compile(r"[.!\u3002]\s*\Z|\A\s*([A-Z]\S*|wh(at|ich|ere|o|y)|how|is|are|does) [a-z]\S* \S")


@dataclass
class Asked:
    """`prompt` is None if neither the record nor the call has one. `is_own` says that it is the record's."""

    prompt: Prompt | None
    answer: str | list[str] | None
    is_own: bool


def read_question(record: Record, given: Prompt | None) -> Asked:
    """The record's own question, or else the call's prompt, with the record's options."""
    name = _question_field(record, given)
    prompt = None if is_template(given) else given
    if name is not None:
        prompt = _as_prompt(record.take(name), name)
    if prompt is None:
        _refuse_unread_question(record)
        _refuse_lost_question(record)
        return Asked(None, _gold_answer(record, {}), is_own=False)
    options = choices.read_options(record)
    answer = _gold_answer(record, options)
    if name is not None and isinstance(prompt, list):
        asking, reply = split_reply(prompt)
        if name == "conversations":
            prompt = simplify(asking)
        elif answer in (None, reply):  # another answer continues the last turn, which stays open
            prompt = asking
        answer = answer or reply
    if name == "text" and isinstance(record.get("label"), str):  # as in POPE
        answer = answer or record.get("label")
    if options:
        hint = as_text(record.get("hint"), "hint")
        listing = partial(choices.with_options, options=options, hint=hint, instruct=not is_template(given))
        prompt = rewrite_question(prompt, listing)
    return Asked(prompt, answer, is_own=name is not None)


def is_template(prompt: Any) -> bool:
    return isinstance(prompt, str) and SLOT in prompt


def fill_template(template: str, prompt: Prompt) -> Prompt:
    """The template with the question in its slot. A question that already has those words stays."""
    before, _, after = template.partition(SLOT)

    def fill(question: str) -> str:
        if question.startswith(before) and question.endswith(after):
            return question
        return before + question + after

    return rewrite_question(prompt, fill)


def _question_field(record: Record, given: Prompt | None) -> str | None:
    for name in QUESTION:
        if not is_blank(record.get(name)) and (name != "text" or _text_is_question(record, given)):
            return name
    if record.get("prompt") is None:
        return None
    _refuse_unread_question(record)
    return "prompt"  # an empty one shows the photo alone


def _text_is_question(record: Record, given: Prompt | None) -> bool:
    """LLaVA's and POPE's files have their question as "text", and many others have a caption there."""
    is_declared = "question_id" in record or "text" in record.columns.values() or is_template(given)
    if is_declared or "answer" in record or str(record.get("label")).casefold() in ("yes", "no"):
        return True
    has_mark = bool(_QUESTION_MARK.search(str(record.get("text"))))
    if has_mark and given is not None:
        key = record.spelling("text")
        raise InputError(
            f"A record's {key!r} could be its question or a caption. Write {SLOT} in the prompt to ask it, or "
            f"give {way_out(key, METADATA)}."
        )
    return has_mark


def _as_prompt(value: Any, name: str) -> Prompt:
    if name in ("messages", "conversations"):
        value = parse_nested(value)
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise InputError(f"A prompt is text or a list of chat messages, but got {value!r:.80}.")
    return as_messages(list(value))


def _refuse_unread_question(record: Record) -> None:
    """The default prompt is only for a record that can't have a question of its own."""
    for key, value in record.unknown().items():
        if _could_be_question(key, value):
            raise InputError(
                f"A record has no 'prompt' or 'question', but its {key!r} could be one. If it is, give "
                f"{way_out(key, 'prompt')}. If not, give prompt= (--prompt) or {way_out(key, METADATA)}."
            )


def _refuse_lost_question(record: Record) -> None:
    signs = [
        repr(record.spelling(name)) for name in QUESTION if name in record and is_blank(record.get(name))
    ]
    if "question_id" in record:
        signs.append(repr(record.spelling("question_id")))
    if choices.read_options(record):
        signs.append("options")
    if signs:
        raise InputError(
            f"A record has {signs[0]} but no question. Fill it in, or give prompt= (--prompt) for the records "
            "that have none."
        )


def _could_be_question(key: object, value: Any) -> bool:
    """It is named as one or reads as a sentence, and isn't named as a caption."""
    words = words_of(key) or [""]
    if any(word.startswith("caption") for word in words):
        return False
    is_named = any(map(_ASKING_WORD.fullmatch, words)) and not _DESCRIBING_WORD.fullmatch(words[-1])
    return any(is_named or _QUESTION_MARK.search(text) or _SENTENCE.search(text) for text in _texts(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _gold_answer(record: Record, options: choices.Options) -> str | list[str] | None:
    answer = _parse_answers(record.take_label("answer"))
    if isinstance(answer, list):
        return _spellings(record, answer, options)
    if is_blank(answer):
        return _declared_answer(record, options)
    text = as_text(answer, record.spelling("answer"))
    return choices.right_letter(record, "answer", answer, options) if options else text


def _declared_answer(record: Record, options: choices.Options) -> str | None:
    """From a field whose name says whether it is an option's index or its text."""
    for name in ("answer_index", "answer_text"):
        if options and not is_blank(record.get(name)):
            return choices.right_letter(record, name, record.get(name), options)
    if "answer_text" in record.columns.values():
        return as_text(record.get("answer_text"), "answer_text")
    return None


def _parse_answers(value: Any) -> Any:
    """A list of answers as a list, also from a table that holds it as Python printed it."""
    if isinstance(parsed := parse_nested(value), list) and repr(parsed) == value:
        return parsed if not any(isinstance(item, int | float | list) for item in parsed) else value
    if getattr(value, "ndim", 0) == 1:
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _spellings(record: Record, answers: list[Any], options: choices.Options) -> str | list[str] | None:
    """Each once, since a sweep sums them, and the commonest first."""
    key = record.spelling("answer")
    answers = [item.get("answer", item) if isinstance(item, Mapping) else item for item in answers]
    if options:
        answers = [choices.right_letter(record, "answer", answer, options) for answer in answers]
    if not all(isinstance(answer, str) for answer in answers):
        raise InputError(
            f"A record's {key!r} is one answer or a list of texts, but got {answers!r:.80}. Write numbers as "
            f"text, give token ids as vl.Sample(answer=...), or leave it out with {way_out(key, METADATA)}."
        )
    texts = [text for text, _ in Counter(answers).most_common() if text]
    return texts[0] if len(texts) == 1 else texts or None
