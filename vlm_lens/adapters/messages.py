"""A sample's prompt as checked chat messages, with a part for each of its pictures."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from vlm_lens import limits
from vlm_lens.adapters.tokens import ANSWER, PROMPT, SYSTEM
from vlm_lens.data.samples import DEFAULT_PROMPT, Sample
from vlm_lens.data.video import Video, as_video, is_video
from vlm_lens.errors import InputError

Part = dict[str, Any]
Messages = list[dict[str, Any]]
Marks = Mapping[str, str]  # each text that stands for a picture in a prompt, and "image" or "video"

SPEAKERS = {"system": SYSTEM, "user": PROMPT, "assistant": ANSWER}
# Unicode sets these aside for a program's own use, so no prompt or template has them.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
END = "\ufdd2"
PART_FIELDS = {
    "text": {"type", "text"},
    "image": {"type", "image", "path", "url", "index"},
    "video": {"type", "video", "path", "url", "index", "num_frames"},
}
SETTINGS_ELSEWHERE = (
    "Settings go to vl.load: processor_kwargs= for pictures, such as max_pixels, and chat_template_kwargs= for "
    "the template, such as enable_thinking. For a video, give num_frames or vl.Video(source, frames, fps)."
)


def conversation(sample: Sample, marks: Marks) -> tuple[Messages, list[Any]]:
    """The prompt as messages whose content is a list of parts, and its photos or `Video`s in their order."""
    prompt = DEFAULT_PROMPT if sample.prompt is None else sample.prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, list) or not turns:
        raise InputError(f"A prompt is text or a list of chat messages, but got {prompt!r:.80}.")
    messages = [_message(turn, marks) for turn in turns]
    if len(messages) > 1 and _is_unwritten_reply(messages[-1]):
        messages.pop()
    sources = _place_pictures(messages, sample.image_list)
    limits.check("frames", len(sources), "The prompt, with a frame for each photo,")
    return messages, sources


def text_message(role: str, text: str) -> dict[str, Any]:
    """A turn with nothing but this text."""
    return {"role": role, "content": [{"type": "text", "text": text}]}


def inline(message: dict[str, Any], marks: Marks) -> str:
    """A message as one text, with the first mark of its kind for each picture."""
    written = first_marks(marks)
    return "".join(written.get(part["type"]) or part["text"] for part in message["content"])


def first_marks(marks: Marks) -> dict[str, str]:
    """The model's own mark for each kind of picture."""
    return {kind: mark for mark, kind in reversed(list(marks.items()))}


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of these."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def require_characters(text: str, what: str) -> None:
    if found := re.search(f"[{OPEN}{CLOSE}{END}\ud800-\udfff]", text):
        raise InputError(f"{what} holds U+{ord(found[0]):04X}, which isn't a character. Remove it.")


def _is_unwritten_reply(message: dict[str, Any]) -> bool:
    """An empty last turn asks for the generation prompt."""
    blank = all(part["type"] == "text" and not part["text"].strip() for part in message["content"])
    return blank and message["role"] == "assistant" and message.keys() == {"role", "content"}


def _place_pictures(messages: Messages, pictures: list[Any]) -> list[Any]:
    """Gives each empty picture part the next of `pictures`, and returns the sources of all parts."""
    slots = [part for message in messages for part in message["content"] if part["type"] != "text"]
    given = [as_video(source) if is_video(source) else source for source in pictures]
    if given and not slots:
        slots = [{"type": _kind(source)} for source in given]
        next((m for m in messages if m["role"] == "user"), messages[0])["content"][:0] = slots
    for number, slot in enumerate(slots):
        if slot.pop("index", None) not in (None, number):
            raise InputError(
                "Pictures are taken in order, but a part's 'index' says otherwise. Reorder them."
            )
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
    return [given.pop(0) if source is None else source for source in sources]


def _kind(source: Any) -> str:
    return "video" if isinstance(source, Video) else "image"


def _message(turn: Any, marks: Marks) -> dict[str, Any]:
    if not isinstance(turn, dict) or str(turn.get("role")) not in SPEAKERS or turn.get("content") is None:
        raise InputError(
            f"A chat message needs 'content' and a 'role' among {list(SPEAKERS)}, but got {turn!r:.80}. "
            "For one prompt a sample, give a list of samples."
        )
    content = (turn["content"] or [""]) if isinstance(turn["content"], list) else [turn["content"]]
    return {**_given(turn), "content": [p for part in content for p in _parts(part, marks)]}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Tables give every row the same fields, and fill those that it lacks with None."""
    return {name: value for name, value in fields.items() if value is not None}


def _parts(part: Any, marks: Marks) -> list[Part]:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    kind = str(part.get("type")) if isinstance(part, dict) else None
    if kind not in PART_FIELDS or (kind == "text" and not isinstance(part.get("text"), str)):
        raise InputError(f"A message's parts are of type 'text', 'image' or 'video', but got {part!r:.80}.")
    part = _given(part)
    if unread := [name for name in part if name not in PART_FIELDS[kind] and part[name] != ""]:
        raise InputError(f"A message's {kind} part can't set {unread[0]!r}. {SETTINGS_ELSEWHERE}")
    if kind == "text":
        return _split_at_marks(part["text"], marks)
    source = next((part[key] for key in (kind, "path", "url") if key in part), None)
    if "num_frames" in part and (source is None or isinstance(source, Video)):
        raise InputError("num_frames goes beside a video's file or frames. Use vl.Video(source, frames).")
    if kind == "video" and source is not None and not isinstance(source, Video):
        source = Video(source, part.get("num_frames"))
    return [{"type": kind, "source": source, "index": part.get("index")}]


def _split_at_marks(text: str, marks: Marks) -> list[Part]:
    """Text and picture parts. A picture that is `pinned` must stay between the words around it."""
    require_characters(text, "The prompt")
    pieces = re.split(f"({any_of(marks)})", text)
    parts = [
        {"type": marks[p], "pinned": True} if p in marks else {"type": "text", "text": p} for p in pieces if p
    ]
    return parts or [{"type": "text", "text": ""}]


def without_mark_lines(message: dict[str, Any]) -> dict[str, Any]:
    """Marks on lines of their own, before or after the words, only say that there are pictures, as in LLaVA's files.

    Their line breaks are dropped, since the template lays out pictures in its own way.
    """
    parts = [dict(part) for part in message["content"]]
    words = [at for at, part in enumerate(parts) if part.get("text", "").strip()]
    if not words:
        return message
    for before, part in pairwise(parts[: words[0] + 1]):
        if before.pop("pinned", False) and "text" in part:
            part["text"] = re.sub(r"\A\r?\n", "", part["text"])
    for part, after in pairwise(parts[words[-1] :]):
        if after.get("pinned") and part.get("text", "").endswith("\n"):
            part["text"] = re.sub(r"\r?\n\Z", "", part["text"])
            del after["pinned"]
    emptied = {at for at, old in enumerate(message["content"]) if old.get("text") and not parts[at]["text"]}
    return {**message, "content": [part for at, part in enumerate(parts) if at not in emptied]}
