"""A hash of values and of users' code that is the same in every process, by which a run is known again."""

from __future__ import annotations

import hashlib
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
PLAIN = (type(None), bool, int, float, complex, str, bytes)
# What Python keeps in a class for itself, and which may change as the class is used or defined again.
CLASS_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__module__",
    "__slotnames__",
    "__firstlineno__",
    "_abc_impl",
}


def fingerprint(value: Any, known: Iterable[Any] = ()) -> str:
    """Changes with anything that `value` holds, and with the code of users' functions and all that those name.

    Installed code counts by its name alone. So do the objects in `known`, which the caller accounts for otherwise.
    """
    return _Hasher(known).of(value)[:20]


def digest(*parts: Any) -> str:
    """A hash of JSON values. Stored studies' files are named by it, so unlike `fingerprint` it may never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:20]


class _Hasher:
    def __init__(self, known: Iterable[Any]) -> None:
        # By id, with the object itself so that the id stays its own.
        self._done: dict[int, tuple[Any, str]] = {id(one): (one, "known") for one in known}

    def of(self, value: Any) -> str:
        if type(value) in PLAIN:
            return hashlib.sha256(ascii(value).encode()).hexdigest()
        if id(value) not in self._done:
            self._done[id(value)] = (value, "itself")  # for what refers back to it
            hashed = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts(value):
                hashed.update(part if isinstance(part, bytes | memoryview) else self.of(part).encode())
            self._done[id(value)] = (value, hashed.hexdigest())
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
            data = None if value.is_meta else dense.view(torch.uint8).numpy().data
            return [str(value.dtype), list(value.shape), data]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return [str(value.dtype), value.shape, value.tobytes()]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return [part for item in value.items() for part in item]
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, FunctionType | MethodType | CodeType | ModuleType | type):
            return _code_parts(value)
        if isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        with suppress(Exception):  # a lock or an open file, say, holds no setting
            reduced = value.__reduce_ex__(4)
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return []


def _code_parts(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, ModuleType):
        return [value.__name__, None if _is_installed(value.__name__) else _source(value)]
    parts: list[Any] = [value.__qualname__]
    if isinstance(value, FunctionType):
        parts += [_content(cell) for cell in value.__closure__ or ()]
    if _is_installed(value.__module__):
        return [value.__module__, *parts]
    if isinstance(value, type):
        return [*parts, value.__bases__, {k: v for k, v in vars(value).items() if k not in CLASS_BOOKKEEPING}]
    named = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    return [*parts, value.__code__, value.__defaults__, value.__kwdefaults__, named]


def _names(code: CodeType) -> list[str]:
    inner = [name for one in code.co_consts if isinstance(one, CodeType) for name in _names(one)]
    return [*code.co_names, *inner]


def _content(cell: Any) -> Any:
    with suppress(ValueError):  # its variable isn't set yet
        return cell.cell_contents


def _is_installed(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    if package == "vlm_lens" or package in sys.stdlib_module_names:
        return True
    return package != "__main__" and str(getattr(sys.modules.get(package), "__file__", "")).startswith(
        INSTALLED
    )


def _source(module: ModuleType) -> bytes | None:
    file = getattr(module, "__file__", None)
    return Path(file).read_bytes() if file else None
