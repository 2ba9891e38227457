"""A study's output folder. It names the run that owns it, so no other run resumes or replaces it unasked."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_lens.errors import InputError
from vlm_lens.results.files import to_json, write_text

RUN, STUDY, PAGE, PLOT, TRANSPORTS = "run.json", "study.json", "index.html", "depth.png", "transports"
TABLES = ("detectors", "upsampled", "controls", "summary", "best_sites", "overall", "comparisons")
RESULTS = (STUDY, PAGE, PLOT, *(f"{name}.csv" for name in TABLES))
FORMAT = 1


def check(out: Path, run: Mapping[str, Any], overwrite: bool) -> bool:
    """Whether `out` is this run's already. Refuses what is another's."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. A study needs a folder.")
    old, new = _read(out), json.loads(to_json({"format": FORMAT, **run}))
    if old == new:
        return True
    way_out = "Choose another folder, or pass --overwrite (overwrite=True), which reuses what work it can."
    if old is not None and not overwrite:
        changes = [
            _change(name, old.get(name), value) for name, value in new.items() if old.get(name) != value
        ]
        raise InputError(f"{out} holds another run: {'; '.join(changes)}. {way_out}")
    taken = [name for name in (RUN, *RESULTS) if (out / name).exists()]
    taken += [f"{TRANSPORTS}/{path.name}" for path in _transports(out, new) if path.exists()]
    if taken and not overwrite:
        raise InputError(f"{out} holds {taken[0]}, which this run didn't write. {way_out}")
    return False


def claim(out: Path, run: Mapping[str, Any]) -> None:
    """Clears the last run's results first: after a kill, they would pass for this run's."""
    old = _read(out) or {}
    for path in [*(out / name for name in RESULTS), *_transports(out, old)]:
        path.unlink(missing_ok=True)
    write_text(out / RUN, json.dumps(json.loads(to_json({"format": FORMAT, **run})), indent=1))


def transport_path(out: Path, name: str) -> Path:
    return out / TRANSPORTS / f"{Path(name).name}.safetensors"


def _transports(out: Path, run: Mapping[str, Any]) -> list[Path]:
    return [transport_path(out, name) for name in run.get("transports", ())]


def _read(out: Path) -> dict[str, Any] | None:
    try:
        run = json.loads((out / RUN).read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None
    return run if isinstance(run, dict) and isinstance(run.get("transports"), list) else None


def _change(name: str, old: Any, new: Any) -> str:
    shown = f"{name} was {old!r} and is now {new!r}"
    return shown if len(shown) <= 120 and "hash" not in name else f"other {name.removesuffix('_hash')}"
