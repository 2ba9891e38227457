"""From a prompt to the text that the processor gets, and back to the role of every token."""

from __future__ import annotations

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlm_lens.adapters.tokens import ANSWER, PROMPT, SYSTEM, TEMPLATE
from vlm_lens.data.samples import DEFAULT_PROMPT, Sample
from vlm_lens.errors import InputError

Messages = list[dict[str, Any]]
Span = tuple[int, int, int]  # start, end, role

SPEAKERS = {"system": SYSTEM, "user": PROMPT, "assistant": ANSWER}
# Unicode sets these two aside for a program's own use, so no prompt or template has them.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


def conversation(sample: Sample, placeholder: str) -> tuple[Messages, list[Any]]:
    """The sample as messages whose content is a list of parts, and its photos in their order."""
    prompt = DEFAULT_PROMPT if sample.prompt is None else sample.prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, list) or not turns:
        raise InputError(f"A prompt is text or a list of chat messages, but got {prompt!r:.80}.")
    messages = [_message(turn, placeholder) for turn in turns]
    slots = [part for message in messages for part in message["content"] if part["type"] == "image"]
    given = sample.image_list
    if given and not slots:
        slots = [{"type": "image"} for _ in given]
        next((m for m in messages if m["role"] == "user"), messages[0])["content"][:0] = slots
    photos = [slot.pop("image", None) for slot in slots]
    if (empty := sum(photo is None for photo in photos)) != len(given):
        raise InputError(
            f"The prompt has {empty} image placeholder(s) but {len(given)} image(s) came with it. Write one "
            "<image> for each, or none to put them all first."
        )
    if sample.answer:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": sample.answer}]})
    return messages, [given.pop(0) if photo is None else photo for photo in photos]


def _message(turn: Any, placeholder: str) -> dict[str, Any]:
    if not isinstance(turn, dict) or turn.get("role") not in SPEAKERS or turn.get("content") is None:
        raise InputError(
            f"A chat message needs 'content' and a 'role' among {list(SPEAKERS)}, but got {turn!r:.80}. "
            "For one prompt a sample, give a list of samples."
        )
    content = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
    return {"role": turn["role"], "content": [p for part in content for p in _parts(part, placeholder)]}


def _parts(part: Any, placeholder: str) -> list[dict[str, Any]]:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image":
        sources = [part[key] for key in ("image", "path", "url") if part.get(key) is not None]
        return [{"type": "image", "image": sources[0] if sources else None}]
    if kind != "text" or not isinstance(part.get("text"), str):
        raise InputError(f"A message's parts are of type 'text' or 'image', but got {part!r:.80}.")
    parts: list[dict[str, Any]] = []
    for piece in re.split(f"<image>|{re.escape(placeholder)}", part["text"]):
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return [p for p in parts[1:] if p.get("text") != ""] or [{"type": "text", "text": ""}]


def render(messages: Messages, template: Callable[[Messages, bool], str]) -> tuple[str, list[Span]]:
    """The templated text, and where each speaker's own words lie in it. A last reply is left open."""
    replied = messages[-1]["role"] == "assistant"
    marked = template(
        [{**m, "content": [_mark(p, m["role"]) for p in m["content"]]} for m in messages], not replied
    )
    if replied and CLOSE in marked:
        marked = marked[: marked.rindex(CLOSE) + 1]
    first, *rest = re.split(f"{OPEN}(\\d)|{CLOSE}", marked)
    text, spans = first, []
    for role, piece in zip(rest[::2], rest[1::2], strict=True):
        if role is not None:
            spans.append((len(text), len(text) + len(piece), int(role)))
        text += piece
    return text, spans


def _mark(part: dict[str, Any], speaker: str) -> dict[str, Any]:
    words = part.get("text", "").strip()  # marks go inside the white space, which templates may trim
    if not words:
        return part
    return {**part, "text": part["text"].replace(words, f"{OPEN}{SPEAKERS[speaker]}{words}{CLOSE}", 1)}


def token_roles(
    tokenizer: Any, text: str, spans: list[Span], ids: Int[Tensor, " pos"], in_image: Bool[Tensor, " pos"]
) -> Int[Tensor, " pos"]:
    """Roles for `ids`, which are `text` with whatever the processor wrote in for its images."""
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = torch.tensor(plain["offset_mapping"]).reshape(-1, 2)
    known = torch.full((len(offsets),), TEMPLATE)
    for start, end, role in spans:
        known[(offsets[:, 0] < end) & (offsets[:, 1] > start)] = role
    roles, outside = torch.full_like(ids, TEMPLATE), (~in_image).nonzero()[:, 0]
    matcher = SequenceMatcher(None, plain["input_ids"], ids[outside].tolist(), autojunk=False)
    for source, target, length in matcher.get_matching_blocks():
        roles[outside[target : target + length]] = known[source : source + length]
    return roles
