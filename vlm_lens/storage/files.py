"""Every stored file: written whole or not at all, with its kind and format version inside."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_lens import limits
from vlm_lens.errors import FileFormatError
from vlm_lens.storage.atomic import PathLike, atomic, find_current

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

# The file that tells each kind of folder.
MARKS = {
    "study.json": "a concept study",
    "comparison.csv": "a comparison",
    "findings.csv": "a small study",
    "results.safetensors": "another run's results",
    "activations.safetensors": "collected activations",
    "run.json": "a training run or an unfinished study",
}


class NewerFormatError(FileFormatError):
    """A sound file that only a later release can read. Unlike a damaged one, it must not be made anew."""


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: PathLike, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it, as does an apostrophe."""
    safe = table.map(_as_text).rename(columns=_as_text)
    with atomic(path) as scratch:
        # With this line ending, the writer also quotes text that holds a bare carriage return.
        safe.to_csv(scratch, index=False, encoding="utf-8", errors="backslashreplace", lineterminator="\r\n")


def read_labels(path: Path, columns: list[str]) -> set[tuple[str, ...]] | None:
    """What these columns hold in a table from `write_csv`. None if there is no such table at `path`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return {
                tuple(row[name].removeprefix("'") for name in columns) for row in csv.DictReader(file)
            } or None
    except (OSError, ValueError, KeyError, AttributeError, csv.Error):
        return None


def _as_text(value: Any) -> Any:
    risky = isinstance(value, str) and (value[:1] in ("\t", "\r", "'") or value.lstrip()[:1] in tuple("=+-@"))
    return f"'{value}" if risky else value


def storable_text(text: str) -> str:
    """With lone surrogates written out, since UTF-8 has none. A file's name may hold them."""
    return text.encode(errors="backslashreplace").decode()


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) == 0:
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    own_repr = " at 0x" not in repr(value) and not callable(value)
    return repr(value)[:200] if own_repr else getattr(value, "__name__", type(value).__name__)


def write_tensors(
    path: PathLike,
    kind: str,
    format: int,
    tensors: Mapping[str, Tensor],
    header: Any,
    keys: Sequence[str] = (),
) -> None:
    """A safetensors file whose metadata holds `header` as JSON, and the `keys` of the run that claimed it."""
    from safetensors.torch import save_file

    metadata = {"vlm_lens": kind, "format": str(format), "header": to_json(header)}
    if keys:
        metadata["run"] = " ".join(keys)
    with atomic(path) as scratch:
        # Copies, because safetensors refuses tensors that share memory.
        save_file(
            {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}, scratch, metadata
        )
        scratch.chmod(scratch.parent.stat().st_mode & 0o666)  # it is made private, unlike other files


def read_run_keys(path: Path) -> list[str]:
    """The keys that `write_tensors` stored. Any other file has none."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            return str((file.metadata() or {}).get("run", "")).split()
    except (SafetensorError, OSError):
        return []


def read_tensors(path: PathLike, kind: str, format: int) -> tuple[dict[str, Tensor], Any]:
    """Tensors and header. `format` is the newest that this release knows."""
    limits.check_file(_find(path, kind))
    with open_tensors(path, kind, format) as (file, header):
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118


@contextmanager
def open_tensors(path: PathLike, kind: str, format: int) -> Iterator[tuple[Any, Any]]:
    """The memory-mapped file and its header, for reading only some of its tensors."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(_find(path, kind), "pt") as file:
            metadata = file.metadata() or {}
            _check_kind(path, kind, metadata.get("vlm_lens"))
            check_format(path, kind, metadata.get("format"), format)
            yield file, _parsed(metadata.get("header", ""), path, kind)
    except SafetensorError as error:
        raise _damaged(path, kind, error) from None


def read_json(path: PathLike, kind: str, format: int) -> dict[str, Any]:
    """A JSON object that names its kind in "vlm_lens" and its version in "format"."""
    file = _find(path, kind)
    limits.check_file(file)
    fields = _parsed(file.read_bytes(), path, kind)
    _check_kind(path, kind, fields.get("vlm_lens") if isinstance(fields, dict) else None)
    check_format(path, kind, fields.get("format"), format)
    return dict(fields)


def check_format(path: PathLike, kind: str, found: Any, newest: int) -> None:
    """Every format from 1 to `newest` is read."""
    if not (number := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(found))):  # some JSON tools write 1 as 1.0
        raise _damaged(path, kind, f"its format is {found!r:.20}")
    if int(number[1]) > newest:
        raise NewerFormatError(
            f"{path} has {kind} format {found}, and this release reads up to {newest}. Upgrade vlm_lens."
        )


def holds(folder: Path) -> str | None:
    """In words, the run that is in this folder."""
    return next((what for name, what in MARKS.items() if find_current(folder / name).exists()), None)


def _find(path: PathLike, kind: str) -> Path:
    path = Path(path)
    if (file := find_current(path)).is_file():
        return file
    found = " That is a folder." if path.is_dir() else ""
    if what := holds(path if path.is_dir() else path.parent):
        found = f" The folder holds {what}."
    raise FileFormatError(f"No {kind} file at {path}.{found} Check the path.")


def _check_kind(path: PathLike, kind: str, found: Any) -> None:
    if found != kind:
        raise FileFormatError(f"{path} holds {found or 'something else'!s:.40}, not vlm_lens {kind}.")


def _parsed(text: str | bytes, path: PathLike, kind: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, kind, error) from None


def _damaged(path: PathLike, kind: str, reason: Any) -> FileFormatError:
    return FileFormatError(f"{path} is damaged, or isn't a vlm_lens {kind} file ({reason}).")


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("vlm-lens", "torch", "transformers", "transformer-lens", "nnsight"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Passes over a missing or damaged file, which will be made again. A later release's file must not be."""
    try:
        yield
    except NewerFormatError:
        raise
    except FileFormatError:
        pass
