"""Activations on disk, as one file a sample. `model.collect` and the concept study both keep theirs so.

A record is a flat dict of tensors: one for each site, with a row for each token, and any that describe those rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm_lens.storage.files import open_tensors, unless_damaged, write_tensors

KIND = "activations"
FORMAT = 1
Record = dict[str, Tensor]


class RecordFiles:
    """A folder of records by name. Each is written whole or not at all, and any process may add one at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def held(self, name: str) -> set[str]:
        """The tensors that a record has. A missing or damaged file has none, so it is made again."""
        with unless_damaged(), open_tensors(self.path(name), KIND, FORMAT) as (file, _):
            return set(file.keys())
        return set()

    def headers(self) -> Iterator[tuple[str, Any]]:
        """The name and header of each sound record, in the order of the names."""
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            with unless_damaged(), open_tensors(path, KIND, FORMAT) as (_, header):
                yield path.stem, header

    def header(self, name: str) -> Any:
        with open_tensors(self.path(name), KIND, FORMAT) as (_, header):
            return header

    def read(self, name: str, tensors: Iterable[str] | None = None) -> Record:
        """They are memory-mapped, so only the rows that are then used are read."""
        with open_tensors(self.path(name), KIND, FORMAT) as (file, _):
            return {key: file.get_tensor(key) for key in tensors or file.keys()}

    def write(self, name: str, record: Mapping[str, Tensor], header: Any = None) -> None:
        write_tensors(self.path(name), KIND, FORMAT, record, header or {})

    def extend(self, name: str, record: Mapping[str, Tensor]) -> None:
        """Adds to a record. What it holds already stays, since finished work may rest on it."""
        held = self.held(name)
        if not held >= record.keys():
            self.write(name, {**record, **(self.read(name) if held else {})})


def widened(x: Tensor) -> Tensor:
    """In a type that numpy has, with the same values."""
    return x.float() if x.dtype == torch.bfloat16 else x
