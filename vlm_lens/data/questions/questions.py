"""What a record asks, and its gold answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_lens.data.questions import choices
from vlm_lens.data.questions.cells import as_text, is_blank, parse_nested, whole
from vlm_lens.data.questions.conversations import Prompt, as_messages, rewrite_question, split_reply
from vlm_lens.data.questions.fields import METADATA, QUESTION, Record, way_out, words_of
from vlm_lens.errors import InputError

SLOT = "{question}"  # in the call's prompt, where each sample's own question goes

_ASKING_NAME = re.compile(
    r"(question|prompt|quer(y|ie)|instruction|problem|text|input|conversation|message)s?"
)
# A question mark that isn't a URL's, a full stop at the end, or three words after a capital.
_SENTENCE = re.compile(r"\?(?![^\s?]*=)|[\uff1f\u061f]|[.!\u3002]\s*\Z|\A\s*[A-Z]\S* [a-z]\S* \S")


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
    reply = None
    if name is not None:
        prompt = _as_prompt(record.take(name), name)
    if name == "conversations" and isinstance(prompt, list):
        prompt, reply = split_reply(prompt)
    if name == "text" and isinstance(record.get("label"), str):  # as in POPE
        reply = record.get("label")
    if prompt is None:
        _refuse_unread_question(record)
        return Asked(None, _gold_answer(record, {}), is_own=False)
    if options := choices.read_options(record):
        hint = as_text(record.get("hint"), "hint")
        listing = partial(choices.with_options, options=options, hint=hint, instruct=not is_template(given))
        prompt = rewrite_question(prompt, listing)
    answer = _gold_answer(record, options)
    return Asked(prompt, reply if answer is None else answer, is_own=name is not None)


def is_template(prompt: Any) -> bool:
    return isinstance(prompt, str) and SLOT in prompt


def fill_template(template: str, prompt: Prompt) -> Prompt:
    """The template with the question in its slot. A question that already has those words stays."""
    before, _, after = template.partition(SLOT)

    def fill(question: str) -> str:
        return (
            question
            if question.startswith(before) and question.endswith(after)
            else before + question + after
        )

    return rewrite_question(prompt, fill)


def _question_field(record: Record, given: Prompt | None) -> str | None:
    name = next((name for name in QUESTION if _is_filled(record, name)), None)
    return None if name == "text" and not _text_is_question(record, given) else name


def _is_filled(record: Record, name: str) -> bool:
    """An empty "prompt" shows the photo alone, whereas an empty question is a lost one."""
    return record.get(name) is not None if name == "prompt" else not is_blank(record.get(name))


def _text_is_question(record: Record, given: Prompt | None) -> bool:
    """LLaVA's and POPE's files have their question as "text", and many others have a caption there."""
    if "question_id" in record or "text" in record.columns.values() or is_template(given):
        return True
    has_answer = "answer" in record or str(record.get("label")).casefold() in ("yes", "no")
    return given is None and (has_answer or "?" in str(record.get("text")))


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
    signs = [
        repr(record.spelling(name)) for name in QUESTION if name in record and not _is_filled(record, name)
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
    is_named = _ASKING_NAME.fullmatch(words[-1])
    return any(is_named or _SENTENCE.search(text) for text in _texts(value))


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
    return choices.right_letter(record, answer, options) if options else text


def _declared_answer(record: Record, options: choices.Options) -> str | None:
    """From a field whose name says whether it is an option's index or its text."""
    if options and (index := record.get("answer_index")) is not None:
        return choices.letter_of_index(str(whole(index)).strip(), options, record.spelling("answer_index"))
    is_wanted = options or "answer_text" in record.columns.values()
    if is_wanted and (text := as_text(record.get("answer_text"), "answer_text")) is not None:
        return choices.letter_of_text(text, options) or text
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
        answers = [choices.right_letter(record, answer, options) for answer in answers]
    if not all(isinstance(answer, str) for answer in answers):
        raise InputError(
            f"A record's {key!r} is one answer or a list of texts, but got {answers!r:.80}. Write numbers as "
            f"text, give token ids as vl.Sample(answer=...), or leave it out with {way_out(key, METADATA)}."
        )
    texts = [text for text, _ in Counter(answers).most_common() if text]
    return texts[0] if len(texts) == 1 else texts or None
