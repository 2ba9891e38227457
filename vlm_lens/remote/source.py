"""The text of a function, which is what a server gets in place of its compiled code."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType

import psutil
from nnsight.intervention.serialization import _lambda_source

from vlm_lens.errors import TravelError


def text_of(code: CodeType) -> tuple[str, int]:
    """With its first line's number. It is read once, so editing a file doesn't disturb a run under way."""
    return _text_of(code, code.co_filename)  # code from two files may be equal


@lru_cache(maxsize=4096)
def _text_of(code: CodeType, filename: str) -> tuple[str, int]:
    if _is_stale(code, Path(filename)):
        raise TravelError(
            f"{filename} has changed since {code.co_name} was imported, so a server would run other code than "
            "you hold. Reload the module, or restart Python."
        )
    try:
        lines, start = inspect.getsourcelines(code)
        if code.co_name == "<lambda>":
            cells = tuple(CellType() for _ in code.co_freevars)
            return _lambda_source(FunctionType(code, {}, closure=cells)), start
    except (OSError, TypeError):
        raise TravelError(
            f"The function {code.co_qualname} can't go to a server: Python has no source for it. Define it in a "
            "file or a notebook cell."
        ) from None
    # Dedenting would reach into strings of several lines, so an indent is kept, under a block of its own.
    return ("".join(["if True:\n", *lines]), start - 1) if lines[0][0].isspace() else ("".join(lines), start)


def _is_stale(code: CodeType, path: Path) -> bool:
    # Jupyter's debugger writes cells out as files, with their magics.
    if "ipykernel" in path.parent.name or not path.is_file():
        return False
    if path.stat().st_mtime < psutil.Process().create_time():
        return False
    try:
        now = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except SyntaxError:
        return True
    return code not in _within(now)


def _within(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _within(inner)
