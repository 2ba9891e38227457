"""Finished jobs, kept on disk until their run has ended. Each file names the very batches that it covers."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from vlm_lens.engine.plain import flatten, unflatten
from vlm_lens.errors import FileFormatError
from vlm_lens.storage.files import read_tensors, write_tensors

KIND, FORMAT = "remote job", 1


def save(path: Path, record: dict[str, Any]) -> None:
    tensors: list[Tensor] = []
    tree = flatten(record, tensors)
    try:
        write_tensors(path, KIND, FORMAT, {str(number): x for number, x in enumerate(tensors)}, tree)
    except (OSError, SafetensorError) as error:  # the job's result is worth more than its checkpoint
        advice = "Choose another folder with vl.Remote(checkpoints=...)."
        warnings.warn(f"A finished job can't be kept ({error}), so it won't resume. {advice}", stacklevel=2)


def load(path: Path) -> dict[str, Any] | None:
    """None where there is no usable record: the job is then simply run."""
    try:
        tensors, tree = read_tensors(path, KIND, FORMAT)
        record = unflatten(tree, [tensors[str(number)] for number in range(len(tensors))])
        return {name: record[name] for name in ("digests", "dtype", "states", "exported")}
    except (FileFormatError, LookupError, TypeError, ValueError):
        return None
