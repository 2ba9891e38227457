"""Records from a JSON or JSON Lines file, with their photos and videos found relative to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vlm_lens.data.text import json_items, known_keys
from vlm_lens.errors import InputError

SUFFIXES = {".jsonl", ".ndjson", ".json"}
MEDIA = ("image", "images", "video", "videos")
FIELDS = (*MEDIA, "messages", "prompt", "question", "answer", "id", "labels", "metadata", "num_frames")


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each record is, such as "line 3", and the record. Blank lines are passed over."""
    for place, record in json_items(path):
        if not isinstance(record, dict):
            raise InputError(f'{path}, {place}: expected an object such as {{"image": "cat.jpg"}}.')
        yield place, _anchored(spelt(record), path.parent)


def spelt(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Fields may be in any letter case, unless the photo's is in ours: "Answer" is then the user's own column."""
    return dict(record) if {*MEDIA, "messages"} & set(record) else known_keys(record, FIELDS)


def media_parts(prompt: Any) -> list[dict[str, Any]]:
    """The parts of chat messages that stand for a photo or a video."""
    parts = (part for turn in _objects(prompt) for part in _objects(turn.get("content")))
    return [part for part in parts if part.get("type") in ("image", "video")]


def _anchored(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(source: Any) -> Any:
        if isinstance(source, list):
            return [anchor(item) for item in source]
        local = isinstance(source, str) and "://" not in source and not source.startswith(("~/", "data:"))
        return str(folder / source) if local else source

    record.update({key: anchor(record[key]) for key in MEDIA if key in record})
    for part in (part for key in ("messages", "prompt", "question") for part in media_parts(record.get(key))):
        part.update({key: anchor(part[key]) for key in (*MEDIA, "path", "url") if key in part})
    return record


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
