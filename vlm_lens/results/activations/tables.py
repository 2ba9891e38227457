"""A collection's tables: one of its samples, and an index of the rows of each kind of site."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from vlm_lens.adapters.tokens import ROLES
from vlm_lens.engine.collector import PLACES
from vlm_lens.engine.labels import mask_names
from vlm_lens.errors import FileFormatError
from vlm_lens.storage.atomic import find_current
from vlm_lens.storage.files import storable_text, to_json
from vlm_lens.storage.records import Record

EDGES = ("x0", "y0", "x1", "y1")
ABOUT_SAMPLES = ("sample", "photo", "label", "masks", "files", "sizes", "pixel_hashes")
TAKEN = {*ABOUT_SAMPLES, *PLACES, *EDGES, "token", "box", "cover"}
GROUP_ROWS = 2**15  # of an index, held before they are written


def sample_fields(metadata: Mapping[str, Any], labels: Any) -> dict[str, Any]:
    """A sample's own columns: its metadata, and those of its labels that aren't masks."""
    own = dict(metadata)
    label = labels
    if isinstance(labels, Mapping):
        masks = mask_names(labels)
        others = {name: value for name, value in labels.items() if name not in masks}
        label = others.pop("label", None)
        own |= {f"label_{name}" if name in own else name: value for name, value in others.items()}
    if label is None:
        label = own.pop("label", None)
    fields = {f"metadata_{name}" if name in TAKEN else str(name): value for name, value in own.items()}
    return {name: _as_lists(value) for name, value in {"label": label, **fields}.items()}


def _as_lists(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def write_samples(path: Path, samples: Sequence[Mapping[str, Any]]) -> None:
    names = dict.fromkeys([*ABOUT_SAMPLES, *(name for sample in samples for name in sample)])
    columns = {storable_text(name): _column([sample.get(name) for sample in samples]) for name in names}
    pq.write_table(pa.table(columns), path, compression="zstd")


def _column(values: list[Any]) -> pa.Array:
    """Values that have no one type become text."""
    if not any(isinstance(value, dict) for value in values):
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    texts = [value if isinstance(value, str | None) else to_json(value) for value in values]
    return pa.array([text and storable_text(text) for text in texts], pa.string())


class IndexWriter:
    """Writes one table's index a few samples at a time. `token_text` gives a token's text from its id."""

    def __init__(self, path: Path, table: int, token_text: Callable[[int], str]) -> None:
        self.path = path
        self.table = table
        self.token_text = token_text
        self._writer: Any = None
        self._waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        self._rows = 0

    def add(self, number: int, record: Record, masks: Sequence[str]) -> None:
        """Adds the rows of the sample with this number."""
        places, boxes = (record[f"{self.table}/{part}"].clone().numpy() for part in ("places", "boxes"))
        labels = np.array([*map(storable_text, masks), None], dtype=object)[places[:, PLACES.index("label")]]
        if self._rows >= GROUP_ROWS:
            self._flush()
        self._waiting.append((np.full(len(places), number, np.int32), places, boxes, labels))
        self._rows += len(places)

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        samples, places, boxes, labels = map(np.concatenate, zip(*self._waiting, strict=True))
        columns: dict[str, Any] = {"sample": samples, **dict(zip(PLACES, places.T, strict=True))}
        ids, which = np.unique(columns["token_id"], return_inverse=True)
        texts = [self.token_text(token) if token >= 0 else None for token in ids.tolist()]
        columns |= {
            "role": pa.array([None, *ROLES]).take(columns["role"] + 1),
            "token": pa.array(texts, pa.string()).take(which),
            "overview": columns["overview"] > 0,
            "label": pa.array(labels, pa.string()),
            **dict(zip((*EDGES, "cover"), boxes.T, strict=True)),
        }
        table = pa.table(columns)
        self._writer = self._writer or pq.ParquetWriter(self.path, table.schema, compression="zstd")
        self._writer.write_table(table)
        self._waiting = []
        self._rows = 0


def read_table(path: Path, columns: Sequence[str], categories: Sequence[str] = ()) -> pd.DataFrame:
    """A table that must have these columns."""
    try:
        with find_current(path).open("rb") as file:
            table = pq.read_table(file, read_dictionary=list(categories)).to_pandas()
        return table[[*columns, *(name for name in table if name not in columns)]]
    except (OSError, pa.ArrowException, KeyError, ValueError) as error:
        raise FileFormatError(
            f"{path} is missing or damaged ({error!s:.80}). If the collection was replaced, load it again."
        ) from None


def read_index(path: Path, samples: pd.DataFrame, rows: int) -> pd.DataFrame:
    """With each row's sample named, and that sample's plain columns beside it."""
    first = ("sample", "role", "token", "label", "cover", *EDGES)
    index = read_table(path, first, categories=("role", "token", "label"))
    numbers = index["sample"].to_numpy()
    if len(index) != rows or not np.isin(numbers, np.arange(len(samples))).all():
        raise FileFormatError(
            f"{path} doesn't belong to this collection. Collect again, with overwrite=True."
        )
    of_patches = index["label"]
    for name, values in samples.items():
        if values.dtype != object or not values.map(lambda value: isinstance(value, np.ndarray)).any():
            is_number = pd.api.types.is_numeric_dtype(values)
            index[name] = (values if is_number else values.astype("category")).array.take(numbers)
    if of_patches.notna().any():
        of_photos = index["label"].astype(object).where(of_patches.isna(), of_patches.astype(object))
        index["label"] = of_photos.astype("category")
    corners = pa.FixedSizeListArray.from_arrays(index[list(EDGES)].to_numpy().ravel(), len(EDGES))
    index.insert(3, "box", pd.arrays.ArrowExtensionArray(corners))
    return index
