"""From a folder of records to a collection, which `vl.load_activations` opens."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from vlm_lens.results.activations.catalogue import Catalogue, StoredSite
from vlm_lens.results.activations.tables import IndexWriter, write_samples
from vlm_lens.storage.atomic import flush_file
from vlm_lens.storage.records import Record, RecordFiles

SMALL = 2**16  # bytes, below which a file's header and its last disk block would count
PACKED = 2**23  # bytes of small records that go into one file
MOST_EXTRA = 1.1  # times its activations, that a record's file may take and be kept as it is


class CollectionWriter:
    """Is given the samples in order, and writes all of a collection but its main file.

    Args:
        root: The collection's folder.
        folder: The subfolder to write.
        tables: The number of each site's table.
        token_text: Gives a token's text from its id.
    """

    def __init__(
        self, root: Path, folder: str, tables: Mapping[str, int], token_text: Callable[[int], str]
    ) -> None:
        self.root = root
        self.tables = tables
        self.catalogue = Catalogue(folder, {}, [], torch.empty(0), {}, [])
        (root / folder).mkdir(parents=True, exist_ok=True)
        self._indices = [
            IndexWriter(root / self.catalogue.index_path(table), table, token_text)
            for table in range(max(tables.values()) + 1)
        ]
        self._samples: list[Mapping[str, Any]] = []
        self._rows: list[list[int]] = []  # by file and table
        self._small: list[Record] = []
        self._small_bytes = 0

    def adopt(self, file: Path, record: Record, sample: Mapping[str, Any]) -> None:
        """Adds a record from another folder. A large one is linked and not copied, and small ones are packed."""
        self._describe(record, sample)
        size = sum(record[site].nbytes for site in self.tables)
        if size < SMALL or file.stat().st_size > MOST_EXTRA * size:
            self._small.append({site: record[site].clone() for site in self.tables})
            self._small_bytes += size
            if self._small_bytes >= PACKED:
                self._pack()
            return
        self._pack()
        target = RecordFiles(self.root).path(self._list(record))
        try:
            os.link(file, target)
        except OSError:  # some file systems have no hard links
            shutil.copyfile(file, target)
            flush_file(target)

    def refer(self, name: str, record: Record, sample: Mapping[str, Any]) -> None:
        """Adds a record that is in the collection's folder already, under this name."""
        self._describe(record, sample)
        self._list(record, name)

    def finish(self, meta: dict[str, Any], notes: list[str]) -> Catalogue:
        self._pack()
        for index in self._indices:
            index.close()
            flush_file(index.path)
        write_samples(self.root / self.catalogue.samples_path, self._samples)
        flush_file(self.root / self.catalogue.samples_path)
        self.catalogue.rows = torch.tensor(self._rows)
        self.catalogue.meta = meta
        self.catalogue.notes = notes
        return self.catalogue

    def _describe(self, record: Record, sample: Mapping[str, Any]) -> None:
        for index in self._indices:
            index.add(len(self._samples), record, sample["masks"])
        self._samples.append(sample)
        for name, table in self.tables.items():
            dtype = str(record[name].dtype).removeprefix("torch.")
            if name not in self.catalogue.sites:
                self.catalogue.sites[name] = StoredSite(
                    shape=[*record[name].shape[1:]], dtype=dtype, table=table
                )
            elif self.catalogue.sites[name].dtype != dtype:
                self.catalogue.sites[name].dtype = "float32"

    def _list(self, record: Record, name: str | None = None) -> str:
        """Lists the next file, and gives its name."""
        name = name or f"{self.catalogue.folder}/{len(self._rows):06d}"
        counts = {table: len(record[site]) for site, table in self.tables.items()}
        self._rows.append([counts[table] for table in sorted(counts)])
        self.catalogue.files.append(name)
        return name

    def _pack(self) -> None:
        if self._small:
            joined = {site: torch.cat([record[site] for record in self._small]) for site in self.tables}
            RecordFiles(self.root).write(self._list(joined), joined)
        self._small = []
        self._small_bytes = 0
