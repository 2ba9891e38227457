"""A collection's main file, which says what sites it has and which files hold their rows."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from vlm_lens.errors import FileFormatError
from vlm_lens.storage.files import read_tensors, write_tensors

KIND = "collection"
FORMAT = 1
FILE = "activations.safetensors"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
NAME = re.compile(r"[\w-]+(/[\w-]+)?")  # so that it can't lead out of the collection's folder


class StoredSite(BaseModel):
    """`shape` is that of one row, and `table` numbers the index that describes the rows."""

    shape: list[PositiveInt]
    dtype: str
    table: NonNegativeInt


@dataclass
class Catalogue:
    """What a collection holds.

    Attributes:
        folder: The subfolder with its tables. It is named by a hash of the run and its samples, so an open
            collection never reads the files of one that has replaced it.
        files: The records that hold the rows, in order, by their paths without the suffix.
        rows: How many of each table's rows are in each file.
    """

    folder: str
    sites: dict[str, StoredSite]
    files: list[str]
    rows: Int[Tensor, "file table"]
    meta: dict[str, Any]
    notes: list[str]

    @property
    def samples_path(self) -> str:
        return f"{self.folder}/samples.parquet"

    def index_path(self, table: int) -> str:
        return f"{self.folder}/index-{table}.parquet"

    def save(self, file: Path, keys: Sequence[str] = ()) -> None:
        sites = {name: site.model_dump() for name, site in self.sites.items()}
        header = {"folder": self.folder, "sites": sites, "meta": self.meta, "notes": self.notes}
        # As a tensor, since safetensors limits the size of a header.
        files = torch.frombuffer(bytearray(json.dumps(self.files).encode()), dtype=torch.uint8)
        write_tensors(file, KIND, FORMAT, {"files": files, "rows": self.rows}, header, keys)


def read_catalogue(file: Path) -> Catalogue:
    tensors, header = read_tensors(file, KIND, FORMAT)
    try:
        catalogue = Catalogue(
            folder=header["folder"],
            sites={name: StoredSite(**site) for name, site in header["sites"].items()},
            files=json.loads(tensors["files"].numpy().tobytes()),
            rows=tensors["rows"].clone(),
            meta={**header["meta"]},
            notes=[str(note) for note in header["notes"]],
        )
        _check(catalogue)
    except (LookupError, TypeError, ValueError, AttributeError, ValidationError) as error:
        raise FileFormatError(
            f"{file} is damaged ({error!r:.80}). Collect again, with overwrite=True."
        ) from None
    return catalogue


def _check(catalogue: Catalogue) -> None:
    files, tables = catalogue.rows.shape
    if files != len(catalogue.files) or catalogue.rows.dtype != torch.long or (catalogue.rows < 0).any():
        raise ValueError("its counts of rows don't fit its files")
    if not all(NAME.fullmatch(name) for name in (catalogue.folder, *catalogue.files)):
        raise ValueError("it names a file outside its folder")
    if not all(site.dtype in DTYPES and site.table < tables for site in catalogue.sites.values()):
        raise ValueError("a site has no known type or table")
