"""The value of one field, whichever library or file format it came through."""

from __future__ import annotations

import ast
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlm_lens.errors import InputError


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
