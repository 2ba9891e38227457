"""Whatever was given as data, as a run of items: photos, records or samples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_lens.data.paths import files_under, locate, printable
from vlm_lens.data.photos import find_photos, is_file
from vlm_lens.data.questions import files, tables
from vlm_lens.data.questions.fields import Columns
from vlm_lens.data.video import is_video
from vlm_lens.errors import InputError


@dataclass
class Source:
    """The items, and what is known of them as a whole."""

    items: Iterable[Any]
    total: int | None
    is_table: bool = False  # where an empty cell says nothing of what was meant
    file: Path | None = None  # that they were read from
    places: list[str] | None = None  # of each, such as "line 3"

    def place(self, index: int) -> str:
        """Where an item is, for an error's message."""
        place = self.places[index] if self.places else f"record {index + 1}"
        return place.capitalize() if self.file is None else f"{self.file}, {place}"


@dataclass(frozen=True)
class InFolder:
    """A photo or video that was found in a folder. `name` is its path within the folder."""

    path: Path
    name: Path


def open_source(data: Any, columns: Columns) -> Source:
    if isinstance(data, str | os.PathLike):
        return _from_path(data)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if tables.is_pandas(data):
        return Source(tables.pandas_records(data), len(data), is_table=True)
    if is_file(data) or getattr(data, "ndim", 4) < 4 or not isinstance(data, Iterable):
        return Source([data], 1)
    tables.refuse_batches(data)
    total = len(data) if isinstance(data, Sized) else None
    if not tables.is_dataset(data):
        return Source(data, total)
    rows = tables.dataset_records(data, columns)
    return Source(list(rows) if tables.has_text_photos(data) else rows, total, is_table=True)


def _from_mapping(data: Mapping[Any, Any]) -> Source:
    if data and all(hasattr(split, "column_names") for split in data.values()):
        raise InputError(f"This data set has several splits. Choose one of {list(data)}.")
    tables.refuse_columns(data, is_all_data=True)
    placed = files.records_within(data)
    return Source([data], 1) if placed is None else _from_placed(placed, None)


def _from_path(data: str | os.PathLike[str]) -> Source:
    path = locate(data)
    if not os.fspath(data) or not os.path.exists(path):  # noqa: PTH110  (unlike Path's, it never raises)
        raise InputError(f"No such photo or folder: {data}. Check the path.")
    if path.is_dir():
        found = [InFolder(file, Path(printable(file.relative_to(path)))) for file in _find_media(path)]
        return Source(found, len(found))
    if path.suffix.lower() in {*files.JSON, *files.TABLES, *files.UNREAD}:
        return _from_placed(files.read_records(path), path)
    return Source([data], 1)


def _from_placed(placed: list[files.Placed], file: Path | None) -> Source:
    return Source(
        items=[record for _, record in placed],
        total=len(placed),
        is_table=file is not None and file.suffix.lower() in files.TABLES,
        file=file,
        places=[place for place, _ in placed],
    )


def _find_media(folder: Path) -> list[Path]:
    """A folder's photos, or if it has none, its videos."""
    try:
        return find_photos(folder)
    except InputError:
        if videos := [path for path in files_under(folder) if is_video(path)]:
            return videos
        raise
