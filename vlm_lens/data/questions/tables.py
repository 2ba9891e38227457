"""The rows of pandas tables and Hugging Face data sets, as records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from PIL import Image

from vlm_lens.data.questions.fields import Columns, Record, plain
from vlm_lens.errors import InputError

BATCHES = (
    "Give a DataLoader's .dataset, with batch_size= for the batches, and cut a data set with limit= or "
    ".select(...). For one prompt with several photos, name the field 'images'."
)


def is_pandas(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def is_dataset(data: Any) -> bool:
    return hasattr(data, "cast_column") and hasattr(data, "features")


def pandas_records(table: Any) -> list[dict[Any, Any]]:
    if repeated := table.columns[table.columns.duplicated()].tolist():
        raise InputError(f"The table has two columns named {repeated[0]!r}. Rename one.")
    if table.index.name is not None and table.index.name not in table.columns:
        table = table.reset_index()
    # One empty cell turns a column of whole numbers to floats, and the answer 2 would be asked for as "2.0".
    widened = [name for name, column in table.items() if column.dtype.kind == "f" and column.hasnans]
    table = table.astype(table[widened].convert_dtypes().dtypes.to_dict())
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def has_text_photos(dataset: Any) -> bool:
    """Such a column may refer to other rows, as MMBench's does, and costs nothing to decode."""
    feature = (dataset.features or {}).get("image")
    return isinstance(dataset, Sized) and "string" in getattr(feature, "dtype", "")


def dataset_records(dataset: Any, columns: Columns) -> Iterator[dict[str, Any]]:
    """Its rows. An answer that is stored as a class's number becomes the class's name."""
    features = Record(dataset.features or {}, columns)
    classes = getattr(features.get("answer"), "names", None)
    for row in _rows(dataset):
        if classes:
            key = features.spelling("answer")
            number = plain(row[key])
            row[key] = classes[number] if number is not None and number >= 0 else None
        yield row


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The datasets library decodes photos as it gives a row, so one damaged photo would end the stream."""
    table: Any = dataset
    if not isinstance(dataset, Sized):
        yield from dataset
        return
    for index in range(len(table)):
        try:
            row = table[index]
        except (OSError, SyntaxError, Image.DecompressionBombError):
            row = table.with_format("arrow")[index].to_pylist()[0]  # undecoded, for `prepare` to name
        yield row


def refuse_batches(data: Any) -> None:
    """A DataLoader's batch would make one prompt of all its photos."""
    from_torch = any(kind.__module__ == "torch.utils.data.dataloader" for kind in type(data).__mro__)
    if from_torch and getattr(data, "batch_sampler", getattr(data, "_auto_collation", None)):
        raise InputError(f"A DataLoader gives batches, and samples are read one at a time. {BATCHES}")


def refuse_columns(item: Mapping[Any, Any], is_all_data: bool) -> None:
    """Refuse a mapping of columns, as from `dataset[:3]` or a DataLoader, in place of one record."""
    if not isinstance(photos := item.get("image"), list):
        return
    others = [value for key, value in item.items() if key not in ("image", "labels")]
    if (others or is_all_data) and all(_is_column(value, len(photos)) for value in others):
        raise InputError(f"These look like columns, and would make one prompt of all the photos. {BATCHES}")


def _is_column(value: Any, length: int) -> bool:
    if getattr(value, "ndim", 0):
        return len(value) == length
    if not isinstance(value, list | tuple) or len(value) != length:
        return False
    return not any(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in value)
