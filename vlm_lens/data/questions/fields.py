"""A record's fields: which is which, by our names or the user's `columns=`, and their values as plain Python."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from vlm_lens.errors import InputError

Columns = Mapping[str, str]  # from the user's name for a field to ours

# The names in a group say the same thing, and are tried in this order.
PHOTO = ("image", "images", "image_id")
VIDEO = ("video", "videos")
QUESTION = ("messages", "conversations", "prompt", "question", "text")
OPTIONS = ("choices", "options", "candidates")
ANSWER = ("answer", "answer_index", "answer_text")
ID = ("id", "question_id")
GROUPS = (PHOTO, VIDEO, QUESTION, OPTIONS, ANSWER, ID)
NAMES = (*(name for group in GROUPS for name in group), "hint", "index", "label", "labels", "num_frames")
METADATA = "metadata"

_NUMBERED_PHOTO = re.compile(r"image_?(\d+)")
_ONE_OPTION = re.compile(r"(?:option|choice|a(?=\d))_?([a-z]|\d\d?)")
_ALL_OPTIONS = re.compile(r"(?!n_|num)(\w+_)?(choice|option)(s|_list)(_\w+)?")  # such as answer_choices


class Record:
    """A record's fields under our names. `unread` holds, under the user's names, what will be metadata."""

    def __init__(self, item: Mapping[Any, Any], columns: Columns) -> None:
        self.item = item
        self.columns = columns
        self.unread = {key: plain(value) for key, value in item.items()}
        self._keys = _match(tuple(item), tuple(columns.items()))

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    @property
    def names(self) -> list[str]:
        return list(self._keys)

    def spelling(self, name: str) -> str:
        """The user's name for the field."""
        return str(self._keys[name][0])

    def get(self, name: str) -> Any:
        """The field's value, or None. It also stays in the metadata."""
        values = [plain(self.item.get(key)) for key in self._keys.get(name, ())]
        if len(values) > 1:  # the photos of several columns
            return [photo for value in values for photo in as_list(value) or [None]]
        return values[0] if values else None

    def take(self, name: str) -> Any:
        """The field's value, or None. It leaves the metadata."""
        for key in self._keys.get(name, ()):
            self.unread.pop(key, None)
        return self.get(name)

    def take_label(self, name: str) -> Any:
        """The same, but a column that `columns=` gave this name stays, so that results can be grouped by it."""
        return self.get(name) if name in self.columns.values() else self.take(name)

    def unknown(self) -> dict[Any, Any]:
        """The unread fields of which neither their name nor `columns=` says what they are."""
        telling = [name for name in self._keys if name != "text" and len(name) > 1]
        known = {*self.columns, *(key for name in telling for key in self._keys[name])}
        return {key: value for key, value in self.unread.items() if key not in known}


def check_columns(columns: Columns) -> Columns:
    if not isinstance(columns, Mapping):
        raise InputError(
            f"columns= maps your names to ours, as in {{'problem': 'prompt'}}, but got {columns!r:.80}."
        )
    for theirs, ours in columns.items():
        if not isinstance(ours, str) or _our_name(ours) != ours:
            raise InputError(
                f"columns= maps {theirs!r} to {ours!r}, which isn't a field that is read. Your name comes "
                f"first, and then one of {', '.join(NAMES)}, an option's capital letter, or {METADATA}."
            )
        if ours not in ("image", "images", METADATA) and [*columns.values()].count(ours) > 1:
            raise InputError(f"columns= maps several fields to {ours!r}. Keep one.")
    return columns


def require_columns(columns: Columns, items: Iterable[Any]) -> None:
    """Refuse a name that no record has, as a misspelt one would otherwise change nothing."""
    found = dict.fromkeys(key for item in items if isinstance(item, Mapping) for key in item)
    if missing := [name for name in columns if name not in found]:
        has = f"the records have {list(found)!r:.400}" if found else "the data holds no records"
        raise InputError(f"columns= (--column) names {missing[0]!r}, but {has}. Your name comes first.")


def way_out(key: object, name: str) -> str:
    """How to map a field, in Python and in a command."""
    return f"columns={{{key!r}: {name!r}}} (--column {key}={name})"


def words_of(key: object) -> list[str]:
    """The words of a field's name, such as "imagePath" or "Question ID", in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key)).casefold())


@lru_cache(maxsize=64)  # a file's records mostly have the same keys
def _match(keys: tuple[Any, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, list[Any]]:
    """The user's keys for each of our names. A mapped column displaces the others of its group."""
    matched: dict[str, list[Any]] = {}
    for theirs, ours in columns:
        if ours != METADATA:
            matched.setdefault(ours, []).append(theirs)
    displaced = {name for group in GROUPS if matched.keys() & group for name in group}
    free = [key for key in keys if key not in dict(columns)]
    if {*free} & {"image", "images", *VIDEO}:  # then "Video", say, is a column of the user's own
        displaced |= {"image", "images", *VIDEO} - {*free}
    for key in sorted(free, key=lambda key: _our_name(key) != key):  # our own spelling goes first
        if (name := _our_name(key)) is not None and name not in displaced:
            matched.setdefault(name, [key])
    return matched


def _our_name(key: object) -> str | None:
    name = "_".join(words_of(key))
    if name in (*NAMES, METADATA):
        return name
    if _ALL_OPTIONS.fullmatch(name):
        return "choices"
    if found := _NUMBERED_PHOTO.fullmatch(name):
        return f"image_{int(found[1])}"
    if found := _ONE_OPTION.fullmatch(name):
        return f"option_{int(found[1])}" if found[1].isdecimal() else found[1].upper()
    return name.upper() if re.fullmatch("[a-z]", name) else None


def plain(value: Any) -> Any:
    """The value in Python's own types, and None for NaN. Arrays of numbers stay, as they may be photos."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":  # how pandas holds Parquet's lists
        return [plain(item) for item in value]
    return value


def parse_nested(value: Any) -> Any:
    """The list or mapping that a text spells, in JSON or as Python prints it. Other values stay."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about the backslashes of LaTeX
                parsed = parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            return parsed
    return value


def whole(value: Any) -> Any:
    """A table's column of whole numbers turns to floats if one cell is empty."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_text(value: Any, name: str) -> str | None:
    if isinstance(value, list | tuple | Mapping):
        raise InputError(f"A record's {name!r} is one text or number, but got {value!r:.80}.")
    return None if value is None else str(value)


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
