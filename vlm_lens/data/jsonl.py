"""Records from a JSON Lines file, with their photos and videos found relative to it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_lens.errors import InputError

SUFFIXES = {".jsonl", ".ndjson"}
MEDIA = ("image", "images", "video", "videos")


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record and its line's number. Blank lines are passed over."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, line_text in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not (line_text := line_text.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(line_text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large")
            raise InputError(
                f"{path}, line {number}: not JSON ({reason}). Write one object a line."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{path}, line {number}: expected an object such as {{"image": "cat.jpg"}}.')
        yield number, _anchored(record, path.parent)


def _anchored(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    def anchor(source: Any) -> Any:
        if isinstance(source, list):
            return [anchor(item) for item in source]
        local = isinstance(source, str) and "://" not in source and not source.startswith("~")
        return str(folder / source) if local else source

    record.update({key: anchor(record[key]) for key in MEDIA if key in record})
    turns = [turn for key in ("messages", "prompt") for turn in _objects(record.get(key))]
    for part in (part for turn in turns for part in _objects(turn.get("content"))):
        part.update({key: anchor(part[key]) for key in (*MEDIA, "path", "url") if key in part})
    return record


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
