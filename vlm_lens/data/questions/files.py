"""The records of a JSON, JSON Lines, CSV, TSV or Parquet file, each with its place, such as "line 3"."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_lens import limits
from vlm_lens.data.questions.fields import METADATA, NAMES, PHOTO, QUESTION, VIDEO
from vlm_lens.data.text import json_items, read_lines
from vlm_lens.errors import InputError

Placed = tuple[str, Any]

JSON = {".jsonl", ".ndjson", ".json"}
TABLES = {".csv", ".tsv", ".parquet"}
UNREAD = {".txt", ".xlsx", ".xls", ".ods"}  # which may hold questions, in no form that is read
_LARGEST_CELL = 2**31 - 1  # that the csv module allows on every system


def read_records(path: Path) -> list[Placed]:
    suffix = path.suffix.lower()
    if suffix in UNREAD:
        raise InputError(f"{path} isn't a photo or a question file. Save it as CSV, Parquet or JSON Lines.")
    if suffix in JSON:
        records = _from_json(path)
    else:
        records = _from_parquet(path) if suffix == ".parquet" else _from_text_table(path)
    if not records:
        form = "one JSON object a line" if suffix in JSON else "a header, and then one row for each"
        raise InputError(f"{path} holds no records. Write {form}.")
    return records


def records_within(document: Mapping[Any, Any]) -> list[Placed] | None:
    """The records of an object that holds a whole data set, or None if it is itself one record."""
    if _is_objects(document.get("images")) and "file_name" in document["images"][0]:
        return _coco_captions(document)
    if document.keys() & {*PHOTO, *VIDEO, *QUESTION}:
        return None
    for key in ("questions", "annotations", "data"):  # as VQA's and TextVQA's files have them
        if _is_objects(document.get(key)):
            return [(f"record {number}", record) for number, record in enumerate(document[key], 1)]
    by_id = _is_objects(list(document.values())) and not document.keys() & {*NAMES, METADATA}
    if by_id and not any("bytes" in record for record in document.values()):  # as GQA's has them
        return [(f"record {key!r}", {"id": key, **record}) for key, record in document.items()]
    return None


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _coco_captions(document: Mapping[Any, Any]) -> list[Placed]:
    """A record for each caption, which is its answer."""
    captions: Any = document.get("annotations")
    if not _is_objects(captions) or not all("caption" in caption for caption in captions):
        raise InputError(
            "This COCO file has no captions. Give its folder of photos, or read its labels with "
            "vl.data.coco_instances or vl.data.coco_panoptic."
        )
    files = {str(photo.get("id")): photo.get("file_name") for photo in document["images"]}
    records = []
    for number, caption in enumerate(captions, 1):
        record = {**caption, "image": files.get(str(caption.get("image_id")))}
        record["answer"] = record.pop("caption")
        records.append((f"caption {number}", record))
    return records


def _from_json(path: Path) -> list[Placed]:
    records = list(json_items(path))
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{path}, {place}: expected an object such as {{"image": "cat.jpg"}}.')
    return (len(records) == 1 and records_within(records[0][1])) or records


def _from_parquet(path: Path) -> list[Placed]:
    import pyarrow
    import pyarrow.parquet

    limits.check_file(path, "input_bytes")
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.check("input_bytes", sum(group.total_byte_size for group in groups), f"{path}, unpacked,")
            rows = [row for batch in file.iter_batches(256) for row in batch.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} can't be read as Parquet ({error}). Replace it.") from None
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _from_text_table(path: Path) -> list[Placed]:
    """Every cell stays text, so that "007" and "None" are read as written. An empty one is None."""
    rows = _split_rows(path)
    if not rows:
        return []
    header_place, header = rows[0]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path}, {header_place}: two columns are named {repeated[0]!r}. Rename one.")
    width = max(at for at, name in enumerate(header, 1) if name)
    records = []
    for place, cells in rows[1:]:
        if any(cells[width:]):
            raise InputError(
                f"{path}, {place} has more cells than the header on {header_place}. Start the file with "
                "the columns' names, and put quotes around a cell that holds the separator."
            )
        cells += [""] * (width - len(cells))
        record = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
        records.append((place, record))
    return records


def _split_rows(path: Path) -> list[tuple[str, list[str]]]:
    """The rows that aren't empty."""
    lines = read_lines(path)
    if lines[0].startswith("sep="):  # a hint for Excel
        lines[0] = ""
    header = next((line for line in lines if line.strip()), "")
    separator = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows = []
    start = 1
    usual_size = csv.field_size_limit(_LARGEST_CELL)  # a photo in base64 is far over the usual one
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((f"line {start}", cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start} can't be split into cells ({error}). Put quotes around a cell that "
            "holds quotes, and write those inside it twice."
        ) from None
    finally:
        csv.field_size_limit(usual_size)
    return rows
