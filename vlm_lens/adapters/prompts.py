"""From a prompt to the text that the processor gets, and back to the role of every token."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import torch
from jaxtyping import Int
from jinja2 import TemplateError
from torch import Tensor

from vlm_lens import limits
from vlm_lens.adapters.tokens import ANSWER, PROMPT, SYSTEM, TEMPLATE
from vlm_lens.data.samples import DEFAULT_PROMPT, Sample
from vlm_lens.data.video import Video, as_video, is_video
from vlm_lens.errors import InputError

Messages = list[dict[str, Any]]
Template = Callable[[Messages, bool], str]
Span = tuple[int, int, int]  # start, end, role

SPEAKERS = {"system": SYSTEM, "user": PROMPT, "assistant": ANSWER}
# Unicode sets these two aside for a program's own use, so no prompt or template has them.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


def conversation(sample: Sample, marks: Mapping[str, str]) -> tuple[Messages, list[Any]]:
    """The sample as messages whose content is a list of parts, and its photos or `Video`s in their order.

    `marks` maps each text that stands for a picture in a prompt to "image" or "video".
    """
    prompt = DEFAULT_PROMPT if sample.prompt is None else sample.prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, list) or not turns:
        raise InputError(f"A prompt is text or a list of chat messages, but got {prompt!r:.80}.")
    messages = [_message(turn, marks) for turn in turns]
    slots = [part for message in messages for part in message["content"] if part["type"] != "text"]
    given = [as_video(source) if is_video(source) else source for source in sample.image_list]
    if given and not slots:
        slots = [{"type": _kind(source)} for source in given]
        next((m for m in messages if m["role"] == "user"), messages[0])["content"][:0] = slots
    sources = [slot.pop("source", None) for slot in slots]
    empty = [slot["type"] for slot, source in zip(slots, sources, strict=True) if source is None]
    for kind in ("image", "video"):
        if empty.count(kind) != (count := [*map(_kind, given)].count(kind)):
            raise InputError(
                f"The prompt has {empty.count(kind)} {kind} placeholder(s) but {count} {kind}(s) came with it. "
                f"Write one <{kind}> for each, or none to put them all first."
            )
    if len({slot["type"] for slot in slots}) > 1:
        raise InputError("A prompt holds photos or videos, not both. Give the frames as photos instead.")
    if sample.answer not in (None, ""):
        messages.append(_message({"role": "assistant", "content": str(sample.answer)}, {}))
    written = sum(len(part.get("text", "")) for message in messages for part in message["content"])
    limits.check("prompt_characters", written, "The prompt")
    limits.check("frames", len(slots), "The prompt, with a frame for each photo,")
    return messages, [given.pop(0) if source is None else source for source in sources]


def _kind(source: Any) -> str:
    return "video" if isinstance(source, Video) else "image"


def _message(turn: Any, marks: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(turn, dict) or str(turn.get("role")) not in SPEAKERS or turn.get("content") is None:
        raise InputError(
            f"A chat message needs 'content' and a 'role' among {list(SPEAKERS)}, but got {turn!r:.80}. "
            "For one prompt a sample, give a list of samples."
        )
    content = (turn["content"] or [""]) if isinstance(turn["content"], list) else [turn["content"]]
    return {"role": turn["role"], "content": [p for part in content for p in _parts(part, marks)]}


def _parts(part: Any, marks: Mapping[str, str]) -> list[dict[str, Any]]:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("image", "video"):
        source = next((part[key] for key in (kind, "path", "url") if part.get(key) is not None), None)
        if kind == "video" and source is not None and not isinstance(source, Video):
            source = Video(source, part.get("num_frames"))
        return [{"type": kind, "source": source}]
    if kind != "text" or not isinstance(text := part.get("text"), str):
        raise InputError(f"A message's parts are of type 'text', 'image' or 'video', but got {part!r:.80}.")
    if found := re.search(f"[{OPEN}{CLOSE}\ud800-\udfff]", text):
        raise InputError(f"The prompt holds U+{ord(found[0]):04X}, which isn't a character. Remove it.")
    pieces = re.split(f"({_any_of(marks)})", text) if marks else [text]
    parts = [{"type": marks[p]} if p in marks else {"type": "text", "text": p} for p in pieces if p]
    return parts or [{"type": "text", "text": ""}]


def render(messages: Messages, template: Template, marks: Mapping[str, str]) -> tuple[str, list[Span]]:
    """The templated text, and where each speaker's own words lie in it. A last reply is left open."""
    replied = messages[-1]["role"] == "assistant"
    turns = [{**m, "content": [_mark(p, m["role"]) for p in m["content"]]} for m in messages]
    turns, marked = _faithful(turns, template, marks, not replied)
    if messages[0]["role"] != "system":
        marked = _mark_default_system(marked, turns, template, not replied)
    if replied and CLOSE in marked:
        marked = marked[: marked.rindex(CLOSE) + 1]
    first, *rest = re.split(f"{OPEN}(\\d)|{CLOSE}", marked)
    text, spans = first, []
    for role, piece in zip(rest[::2], rest[1::2], strict=True):
        if role is not None:
            spans.append((len(text), len(text) + len(piece), int(role)))
        text += piece
    return text, spans


def inline(message: dict[str, Any], marks: Mapping[str, str]) -> str:
    """A message as one text, with the first mark of its kind for each picture."""
    written = {kind: mark for mark, kind in reversed(list(marks.items()))}
    return "".join(written.get(part["type"]) or part["text"] for part in message["content"])


def _faithful(
    turns: Messages, template: Template, marks: Mapping[str, str], open_reply: bool
) -> tuple[Messages, str]:
    """A form of the turns that the template writes whole and in order, and what it writes.

    LLaVA's templates move pictures to the front of a turn, and Llama's reads a system turn only as a string.
    """

    def layout(text: str) -> list[bool]:
        return [found == OPEN for found in re.findall("|".join([OPEN, _any_of(marks)]), text)]

    def rewritten(turn: dict[str, Any]) -> dict[str, Any]:
        kinds = [part["type"] == "text" for part in turn["content"]]
        one_part = [{"type": "text", "text": inline(turn, marks)}]
        return turn if kinds == sorted(kinds) else {**turn, "content": one_part}

    joined = [rewritten(turn) for turn in turns]
    strings = [
        {**turn, "content": inline(turn, marks)} if turn["role"] == "system" else turn for turn in joined
    ]
    expected = layout("".join(inline(turn, marks) for turn in turns))
    for form in (turns, joined, strings):
        try:
            marked = template(form, open_reply)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None
        if layout(marked) == expected:
            return form, marked
    raise InputError(
        "The model's chat template leaves out or reorders parts of these messages. Move them into the user's turn."
    )


def _any_of(marks: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))


def _mark_default_system(marked: str, turns: Messages, template: Template, open_reply: bool) -> str:
    """Some templates write a system turn of their own. It is found where one of ours would have gone."""
    blank = f"{OPEN}{SYSTEM}{CLOSE}"
    try:
        ours = template(
            [{"role": "system", "content": [{"type": "text", "text": blank}]}, *turns], open_reply
        )
    except (TemplateError, InputError, TypeError):  # this template takes no system turn
        return marked
    before, found, after = ours.partition(blank)
    words = marked[len(before) : len(marked) - len(after)]
    if not (found and words and marked == before + words + after):
        return marked
    return f"{before}{OPEN}{SYSTEM}{words}{CLOSE}{after}"


def _mark(part: dict[str, Any], speaker: str) -> dict[str, Any]:
    words = part.get("text", "").strip()  # marks go inside the white space, which templates may trim
    if not words:
        return part
    return {**part, "text": part["text"].replace(words, f"{OPEN}{SPEAKERS[speaker]}{words}{CLOSE}", 1)}


def token_roles(
    tokenizer: Any,
    text: str,
    spans: list[Span],
    ids: Int[Tensor, " pos"],
    placeholder: str,
    pictures: list[tuple[int, int]],
) -> Int[Tensor, " pos"]:
    """Roles for `ids`, which are `text` with each `placeholder` written out as the positions in `pictures`.

    Processors write words of their own around a picture, so each stretch between two is aligned by itself.
    """
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = torch.tensor(plain["offset_mapping"]).reshape(-1, 2)
    known = torch.full((len(offsets),), TEMPLATE)
    for start, end, role in spans:
        known[(offsets[:, 0] < end) & (offsets[:, 1] > start)] = role
    marks = [found.span() for found in re.finditer(re.escape(placeholder), text)] if pictures else []
    if len(marks) != len(pictures):
        raise InputError(
            f"The chat template wrote {len(marks)} {placeholder} for {len(pictures)} picture(s)."
        )
    cuts = [(int((offsets[:, 1] <= start).sum()), int((offsets[:, 0] < end).sum())) for start, end in marks]
    roles = torch.full_like(ids, TEMPLATE)
    for ours, theirs in zip(_between(cuts), _between(pictures), strict=True):
        for source, target, length in _matches(plain["input_ids"][ours], ids[theirs].tolist()):
            roles[theirs][target : target + length] = known[ours][source : source + length]
    return roles


def _between(cuts: list[tuple[int, int]]) -> list[slice]:
    edges = [0, *(edge for cut in cuts for edge in cut), None]
    return [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _matches(a: list[int], b: list[int]) -> Sequence[tuple[int, int, int]]:
    """Runs that two lists share, earliest first. Unless tokens merged at an edge, all of a is one run in b."""
    if (start := "".join(map(chr, b)).find("".join(map(chr, a)))) >= 0:
        return [(0, start, len(a))]
    return SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
