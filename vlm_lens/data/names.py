"""The name list of a mask folder: which concept each mask value stands for."""

from __future__ import annotations

import codecs
import csv
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from vlm_lens.data.coco import read_json
from vlm_lens.data.places import Place
from vlm_lens.errors import InputError

Names: TypeAlias = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]

_VALUE_COLUMNS = ("id", "idx", "index", "value", "pixel value", "class id", "label id")
_NAME_COLUMNS = ("name", "class name", "label name", "class", "label", "concept", "category")
_NUMBER = r"[-+]?\d+(?:\.0+)?"


def read_names(names: Names) -> dict[int, str]:
    """Names by mask value, in order, from a list, a mapping, or a text, CSV or JSON file of either."""
    source = Path(names).expanduser() if isinstance(names, str | os.PathLike) else "The name list"
    try:
        pairs = _from_file(source) if isinstance(source, Path) else _pairs(names)
        found: dict[int, str] = {}
        for value, name in pairs:
            if not isinstance(name, str) or not name.strip() or not _is_number(value):
                raise ValueError(f"{value!r} and {name!r} are not a whole number and a name")
            if found.setdefault(int(float(value)), name.strip()) != name.strip():
                raise ValueError(f"the value {value} has two names")
        if not found:
            raise ValueError("it is empty")
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        fault = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f'{source} can\'t be read: {fault}. Give one name a line, or a value and a name, as in "7,road".'
        ) from None
    return dict(sorted(found.items()))


def _from_file(path: Path) -> Iterable[tuple[Any, Any]]:
    suffix = path.suffix.lower()
    return _pairs(read_json(Place(path))) if suffix == ".json" else _from_text(_lines(Place(path)), suffix)


def _pairs(listed: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(listed, Mapping):
        for wrapper in ("id2label", "categories", "names", "classes", "labels"):
            if isinstance(listed.get(wrapper), Mapping | list):
                return _pairs(listed[wrapper])
        by_value = all(map(_is_number, listed))
        return listed.items() if by_value else [(value, name) for name, value in listed.items()]
    return [(e["id"], e["name"]) if isinstance(e, Mapping) else (at, e) for at, e in enumerate(listed)]


def _lines(file: Place) -> list[str]:
    content = file.read()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    lines = (line.rstrip() for line in text.splitlines())
    return [line for line in lines if line.strip(",;\t ") and not line.lstrip().startswith(("#", "sep="))]


def _from_text(lines: list[str], suffix: str) -> Iterable[tuple[Any, Any]]:
    if (table := _from_table(lines)) is not None:
        return table
    numbered = [re.fullmatch(rf'"?({_NUMBER})"?\s*[\s,;:=|]\s*(.+)', line.strip()) for line in lines]
    if all(numbered):
        return [(match[1], match[2].strip('",; \t')) for match in numbered if match]
    # Counting lines would shift every name if one of them were a title or a header.
    if 2 * sum(map(bool, numbered)) >= len(lines):
        raise ValueError(f"the line {lines[numbered.index(None)]!r} has no value, though others do")
    if suffix in (".csv", ".tsv") or lines[0].casefold() == "name":
        raise ValueError('a table needs columns headed "id" and "name"')
    if all(re.search(rf"[,;:=\t]\s*{_NUMBER}\b", line) for line in lines):
        raise ValueError("each line has a number after the name")
    return enumerate(lines)


def _from_table(lines: list[str]) -> list[tuple[str, str]] | None:
    """The rows under a header that names a column of values and one of names."""
    for at, line in enumerate(lines[:10]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().casefold().replace("_", " ") for cell in cells]
            value, name = (
                [header.index(c) for c in known if c in header] for known in (_VALUE_COLUMNS, _NAME_COLUMNS)
            )
            if value and name:
                rows = csv.reader(
                    (f"{row}\n" for row in lines[at + 1 :]), delimiter=delimiter, skipinitialspace=True
                )
                padded = [row + [""] * len(header) for row in rows]
                if wide := [row for row in padded if any(row[len(header) :])]:
                    raise ValueError(f"the row of {wide[0][value[0]]!r} has more cells than the header")
                return [(row[value[0]], row[name[0]]) for row in padded]
    return None


def _is_number(value: Any) -> bool:
    return re.fullmatch(_NUMBER, str(value).strip()) is not None
