"""A result's table on disk: CSV if it is short, and otherwise Parquet, which is written a part at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
from numpy.typing import NDArray

from vlm_lens.storage.atomic import atomic
from vlm_lens.storage.files import storable_text, write_csv
from vlm_lens.viz.drawable import Drawable

SUFFIXES = (".csv", ".parquet")
MOST_CSV_ROWS = 20_000  # a line takes some twenty times the bytes of its number
GROUP_ROWS = 2**20


def table_suffix(result: Drawable) -> str:
    return ".parquet" if result.data.size > MOST_CSV_ROWS else ".csv"


def write_table(path: Path, result: Drawable) -> None:
    """The rows and columns of `result.to_pandas()`, in the format that the path names."""
    if path.suffix.lower() == ".csv":
        write_csv(path, result.to_pandas())
        return
    parts = _parts(result.dataset, result.main)
    first = next(parts)
    # The main array's own numbers seldom repeat, and all else does.
    varied = [storable_text(str(name)) for name, x in result.dataset.data_vars.items() if x.dtype.kind == "f"]
    options = {
        "compression": "zstd",
        "use_dictionary": [name for name in first.column_names if name not in varied],
        "use_byte_stream_split": [name for name in first.column_names if name in varied],
        "write_statistics": False,
    }
    with atomic(path) as scratch, pq.ParquetWriter(scratch, first.schema, **options) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def number_texts(values: NDArray[Any]) -> tuple[NDArray[np.int32], list[Any]]:
    """Each value as its place among the distinct ones, and those."""
    flat = values.astype(object, copy=False).ravel()
    with suppress(pa.ArrowException, UnicodeError):  # Arrow is faster, but takes only UTF-8 text and None
        encoded = pa.array(flat, pa.large_string()).dictionary_encode("encode")
        return encoded.indices.to_numpy().reshape(values.shape), encoded.dictionary.to_pylist()
    places = {text: place for place, text in enumerate(dict.fromkeys(flat))}
    return np.fromiter(map(places.__getitem__, flat), np.int32, len(flat)).reshape(values.shape), list(places)


def _parts(dataset: xr.Dataset, main: str) -> Iterator[pa.Table]:
    """Text stays numbered, so no row costs a Python object."""
    dims = dataset[main].dims
    alike = dataset[[name for name, array in dataset.data_vars.items() if array.dims == dims]]
    if not dims:
        yield pa.table({storable_text(str(name)): [array.item()] for name, array in alike.data_vars.items()})
        return
    alike = alike.assign_coords({dim: np.arange(alike.sizes[dim]) for dim in dims if dim not in alike.coords})
    names = [*dims, *(name for name in alike.variables if name not in dims)]
    step = max(GROUP_ROWS // max(math.prod(dataset[main].shape[1:]), 1), 1)
    for start in range(0, max(len(dataset[main]), 1), step):
        part = alike.isel({dims[0]: slice(start, start + step)}).compute()
        # Entries that only pad the shorter samples mean nothing.
        kept = part[main].notnull().to_numpy() if "sample" in dims else np.ones(part[main].shape, bool)
        arrays = {name: part.variables[name].set_dims(dims).to_numpy() for name in names}  # type: ignore[no-untyped-call]
        yield pa.table({storable_text(str(name)): _column(values, kept) for name, values in arrays.items()})


def _column(values: NDArray[Any], kept: NDArray[np.bool_]) -> pa.Array:
    """`values` has all the axes of `kept`, with a length of 1 where it doesn't vary."""
    if values.dtype.kind in "biuf":
        return pa.array(np.broadcast_to(values, kept.shape)[kept])
    numbers, distinct = number_texts(values)
    is_missing = np.array([text is None or text != text for text in distinct], bool)
    numbers = np.broadcast_to(numbers, kept.shape)[kept]
    texts = pa.array([storable_text(str(text)) for text in distinct], pa.string())
    return pa.DictionaryArray.from_arrays(pa.array(numbers, mask=is_missing[numbers]), texts)
