"""A hash of values and of users' code that is the same in every process, by which a run is known again."""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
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
    A path counts by its name, and not by what the file holds.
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
        if hasattr(type(value), "cache_info"):  # from functools.cache, whose pickle is only its name
            return [value.__wrapped__]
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
        # What it holds now, since its file may have changed without a reload.
        held = {} if _is_installed(value.__name__) else vars(value)
        return [value.__name__, {name: part for name, part in held.items() if not name.startswith("__")}]
    parts: list[Any] = [value.__qualname__]
    if isinstance(value, FunctionType):
        parts += [_content(cell) for cell in value.__closure__ or ()]
    if _is_installed(value.__module__):
        return [value.__module__, *parts]
    if isinstance(value, type):
        return [*parts, value.__bases__, {k: v for k, v in vars(value).items() if k not in CLASS_BOOKKEEPING}]
    names = _arguments(value.__code__, ("LOAD_GLOBAL", "LOAD_NAME"))
    named = {name: value.__globals__[name] for name in names if name in value.__globals__}
    imported = [_own_module(name) for name in _arguments(value.__code__, ("IMPORT_NAME",))]
    return [*parts, value.__code__, value.__defaults__, value.__kwdefaults__, named, imported]


def _arguments(code: CodeType, operations: tuple[str, ...]) -> list[str]:
    """Of these operations, in the code and the functions within it."""
    inner = [
        name for one in code.co_consts if isinstance(one, CodeType) for name in _arguments(one, operations)
    ]
    return [step.argval for step in dis.get_instructions(code) if step.opname in operations] + inner


def _own_module(name: str) -> ModuleType | None:
    """A module that a function imports as it runs, unless it is installed. It may not have run yet."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.has_location and not str(spec.origin).startswith(INSTALLED):
            return importlib.import_module(name)
    return None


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
