"""Chat messages in a record: LLaVA's form of them, their pictures, and their last question."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from vlm_lens.data.questions.fields import plain
from vlm_lens.data.text import known_keys
from vlm_lens.errors import InputError

Prompt = str | list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant"}


def as_messages(turns: list[Any]) -> list[dict[str, Any]]:
    """Turns in transformers' form or in LLaVA's, as a copy in transformers'."""
    return [_message(turn) for turn in turns]


def split_reply(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str | None]:
    """The conversation without the reply that ends it, and that reply."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        return messages, None
    reply = "".join(part["text"] for part in _parts(messages[-1]) if _is_text(part))
    return messages[:-1], reply or None


def simplify(messages: list[dict[str, Any]]) -> Prompt:
    """One question alone is text."""
    if len(messages) == 1 and messages[0]["role"] == "user" and isinstance(messages[0]["content"], str):
        return messages[0]["content"]
    return messages


def media_parts(prompt: Any) -> list[dict[str, Any]]:
    """The parts of chat messages that stand for a photo or a video."""
    parts = (part for turn in _objects(prompt) for part in _objects(turn.get("content")))
    return [part for part in parts if part.get("type") in ("image", "video")]


def rewrite_question(prompt: Prompt, rewrite: Callable[[str], str]) -> Prompt:
    """A copy in which `rewrite` has changed the text, or the last text of the user's last turn."""
    if isinstance(prompt, str):
        return rewrite(prompt)
    messages = as_messages(prompt)
    asking = [message for message in messages if message["role"] == "user"]
    if not asking:
        raise InputError("These messages have no user's turn to hold the question. Add one.")
    parts = _parts(asking[-1])
    if not any(map(_is_text, parts)):
        parts.append({"type": "text", "text": ""})
    last = next(part for part in reversed(parts) if _is_text(part))
    last["text"] = rewrite(last["text"])
    asking[-1]["content"] = parts
    return messages


def replace_mark(prompt: Prompt, old: str, new: str) -> Prompt:
    """For messages, in those whose content is one text, as LLaVA's is."""
    if isinstance(prompt, str):
        return prompt.replace(old, new)
    return [
        {**turn, "content": turn["content"].replace(old, new)} if isinstance(turn["content"], str) else turn
        for turn in prompt
    ]


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise InputError(
            f"A prompt is one text or a list of chat messages, but this list holds {turn!r:.80}. Give each "
            "question a record of its own, and give a DataLoader's .dataset in place of its batches."
        )
    message = _filled(known_keys(turn, ("from", "value", "role", "content")))
    if "from" in message and "role" not in message:
        speaker = str(message["from"]).strip().casefold()
        message = {"role": _ROLES.get(speaker, speaker), "content": message.get("value")}
    if not isinstance(message.get("role"), str) or message.get("content") is None:
        raise InputError(f"A turn needs 'role' and 'content', or 'from' and 'value', but got {turn!r:.80}.")
    if isinstance(content := message["content"], list):
        message["content"] = [_filled(part) if isinstance(part, Mapping) else part for part in content]
    return message


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every turn and part the keys of all the others, with None for their values."""
    return {key: plain(value) for key, value in fields.items() if value is not None}


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message["content"] if isinstance(message["content"], list) else [message["content"]]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
