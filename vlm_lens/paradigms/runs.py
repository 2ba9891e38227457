"""The JSON files in a run's folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vlm_lens.errors import FileFormatError
from vlm_lens.results.files import write_text

RUN, SCORES = "run.json", "scores.json"
FORMAT = 1


def write_json(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"vlm_lens": kind, "format": FORMAT, **fields}, indent=1))


def read_json(path: Path, kind: str, needed: Iterable[str] = ()) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged ({error}). Restore or remove it.") from None
    if not isinstance(fields, dict) or fields.get("vlm_lens") != kind or not set(needed) <= fields.keys():
        raise FileFormatError(f"{path} isn't a vlm_lens {kind} file. Move it away.")
    if fields.get("format") != FORMAT:
        raise FileFormatError(f"{path} has format {fields.get('format')}, not {FORMAT}. Upgrade vlm_lens.")
    return fields
