"""A study's output folder. It names the run that owns it, so no other run resumes or replaces it unasked."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm_lens.concepts.causal.questions import Causal
from vlm_lens.errors import InputError
from vlm_lens.storage.atomic import settle, together
from vlm_lens.storage.files import check_format, to_json, write_text
from vlm_lens.storage.outputs import check_output, holds

RUN = "run.json"
STUDY = "study.json"
PAGE = "index.html"
PLOT = "depth.png"
TRANSPORTS = "transports"
CAUSAL_PLOT = "causal.png"
CAUSAL_TABLES = ("causal", "causal_trials")
TABLES = (
    *("detectors", "upsampled", "controls", "summary", "best_sites", "overall", "comparisons"),
    *CAUSAL_TABLES,
)
RESULTS = (STUDY, PAGE, PLOT, CAUSAL_PLOT, *(f"{name}.csv" for name in TABLES))
FORMAT = 1


def check(out: Path, run: Mapping[str, Any], overwrite: bool) -> bool:
    """Whether `out` is this run's already, or lacks only its causal test. Refuses what is another's."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. A study needs a folder.")
    check_output(*(out / name for name in (RUN, *RESULTS)), overwrite=True)
    if is_owned(out, run):
        return True
    if overwrite:
        return False
    old = _read(out)
    new = _document(run)
    way_out = "Choose another folder, or pass --overwrite (overwrite=True), which reuses what work it can."
    if old is not None:
        raise InputError(f"{out} holds another run: {'; '.join(_changes(old, new))}. {way_out}")
    taken = [name for name in (RUN, *RESULTS) if (out / name).exists()]
    taken += [f"{TRANSPORTS}/{path.name}" for path in _transports(out, new) if path.exists()]
    if taken:
        what = f" ({found})" if (found := holds(out)) else ""
        raise InputError(f"{out} holds {taken[0]}, which this run didn't write{what}. {way_out}")
    return False


def is_owned(out: Path, run: Mapping[str, Any]) -> bool:
    """Whether `out` is this run's, or that of this run without its causal test."""
    old = _read(out)
    return old is not None and old == {k: v for k, v in _document(run).items() if k != "causal" or k in old}


def begin(out: Path, run: Mapping[str, Any]) -> None:
    """Marks a folder that has no results as this run's. Earlier results stay until the new ones are ready."""
    if not any((out / name).exists() for name in RESULTS):
        with replacing(out, run):
            pass


def causal_of(out: Path) -> Causal | None:
    """The settings of the folder's causal test, if it has one."""
    try:
        return Causal(**(_read(out) or {})["causal"])
    except (KeyError, TypeError, OSError):  # `check` says what is wrong with such a folder
        return None


def is_begun(out: Path) -> bool:
    return out.is_dir() and _read(out) is not None


@contextmanager
def replacing(out: Path, run: Mapping[str, Any]) -> Iterator[None]:
    """What this block writes takes the place of the last run's results all at once, or not at all."""
    with together(out, stale=[*(out / name for name in RESULTS), *_transports(out, _read(out) or {})]):
        write_text(out / RUN, json.dumps(_document(run), indent=1))
        yield


def transport_path(out: Path, name: str) -> Path:
    return out / TRANSPORTS / f"{Path(name).name}.safetensors"


def _document(run: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(to_json({"format": FORMAT, **run})))


def _transports(out: Path, run: Mapping[str, Any]) -> list[Path]:
    return [transport_path(out, str(name)) for name in run.get("transports", ())]


def _read(out: Path) -> dict[str, Any] | None:
    """None if no study owns the folder."""
    settle(out)
    try:
        run = json.loads((out / RUN).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(run, dict) or run.get("vlm_lens"):  # as a training run's has
        return None
    if isinstance(run.get("format"), int) and run["format"] > FORMAT:
        check_format(out / RUN, "study run", run["format"], FORMAT)
    return run if isinstance(run.get("transports"), list) else None


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name in {**new, **old}:
        was = old.get(name)
        now = new.get(name)
        if was == now:
            continue
        if name == "causal" and isinstance(was, dict):
            yield from _changes(was, now, "causal_") if now else ["it has a causal test, and this has none"]
            continue
        shown = f"{prefix}{name} was {was!r} and is now {now!r}"
        plain = len(shown) <= 120 and "hash" not in name
        yield shown if plain else f"other {prefix}{name.removesuffix('_hash')}"
