"""Every stored file: written whole or not at all, with its kind and format version inside."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_lens.errors import FileFormatError

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Gives a scratch path that takes the place of `path` only if the block ends well."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(path: PathLike, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it, as does an apostrophe."""
    safe = table.map(_as_text).rename(columns=_as_text)
    with atomic(path) as scratch:
        # With this line ending, the writer also quotes text that holds a bare carriage return.
        safe.to_csv(scratch, index=False, encoding="utf-8", errors="backslashreplace", lineterminator="\r\n")


def _as_text(value: Any) -> Any:
    risky = isinstance(value, str) and (value[:1] in ("\t", "\r", "'") or value.lstrip()[:1] in tuple("=+-@"))
    return f"'{value}" if risky else value


def to_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) == 0:
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    own_repr = " at 0x" not in repr(value) and not callable(value)
    return repr(value)[:200] if own_repr else getattr(value, "__name__", type(value).__name__)


def write_tensors(path: PathLike, kind: str, format: int, tensors: Mapping[str, Tensor], header: Any) -> None:
    """A safetensors file whose metadata holds `header` as JSON."""
    from safetensors.torch import save_file

    metadata = {"vlm_lens": kind, "format": str(format), "header": to_json(header)}
    with atomic(path) as scratch:
        # Copies, because safetensors refuses tensors that share memory.
        save_file(
            {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}, scratch, metadata
        )
        scratch.chmod(scratch.parent.stat().st_mode & 0o666)  # it is made private, unlike other files


def read_tensors(path: PathLike, kind: str, format: int) -> tuple[dict[str, Tensor], Any]:
    """Tensors and header. `format` is the newest that this release knows."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise FileFormatError(f"No {kind} file at {path}. Check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("vlm_lens")) != kind:
                raise FileFormatError(f"{path} holds {found or 'something else'}, not vlm_lens {kind}.")
            if int(metadata["format"]) > format:
                raise FileFormatError(
                    f"{path} has {kind} format {metadata['format']}, and this release reads up to {format}. "
                    "Upgrade vlm_lens."
                )
            return {name: file.get_tensor(name) for name in file.keys()}, json.loads(metadata["header"])  # noqa: SIM118
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise FileFormatError(f"{path} is damaged, or isn't a vlm_lens {kind} file ({error}).") from None


@cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("vlm-lens", "torch", "transformers", "transformer-lens", "nnsight"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found
