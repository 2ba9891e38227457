"""The JSON files in a run's folder."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_lens.errors import FileFormatError
from vlm_lens.storage import files

RUN = "run.json"
SCORES = "scores.json"
FORMAT = 1


def write_json(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    files.write_text(path, json.dumps({"vlm_lens": kind, "format": FORMAT, **fields}, indent=1))


def read_json(path: Path, kind: str, needed: Mapping[str, type]) -> dict[str, Any]:
    """`needed` gives the type of each field that must be there."""
    fields = files.read_json(path, kind, FORMAT)
    if wrong := [name for name, wanted in needed.items() if not isinstance(fields.get(name), wanted)]:
        raise FileFormatError(f"{path} is damaged: {wrong[0]!r} is missing or wrong. Restore or remove it.")
    return fields


def read_run(path: Path) -> dict[str, Any]:
    run = read_json(path, "training run", {"settings": dict, "stages": list})
    planned = run["settings"].get("stages")
    if not isinstance(planned, list) or not all(isinstance(x, dict) and "name" in x for x in planned):
        raise FileFormatError(f"{path} is damaged: it doesn't list its stages. Restore or remove it.")
    return run
