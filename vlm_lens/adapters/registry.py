"""Finds the adapter for a model: ours, a registered one, or one from an entry point."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from vlm_lens.adapters.base import Adapter
from vlm_lens.errors import UnsupportedModelError

A = TypeVar("A", bound=type[Adapter])

_registered: dict[str, type[Adapter]] = {}


def register_adapter(adapter: A) -> A:
    """Use this adapter for its `model_types`, ahead of any other. Works as a class decorator."""
    _registered.update(dict.fromkeys(adapter.model_types, adapter))
    return adapter


def adapter_for(config: Any) -> type[Adapter]:
    kind = getattr(config, "model_type", None)
    if kind in _registered:
        return _registered[kind]
    plugins = entry_points(group="vlm_lens.adapters")  # named by model_type, so only one is imported
    if kind in plugins.names:
        adapter: type[Adapter] = plugins[kind].load()
        return adapter
    ours = _built_in()
    if kind not in ours:
        known = ", ".join(sorted({*ours, *_registered, *plugins.names}))
        raise UnsupportedModelError(
            f"No adapter for models of type {kind!r}. Supported: {known}. Add one with vl.register_adapter."
        )
    return ours[kind]


@cache
def _built_in() -> dict[str, type[Adapter]]:
    """From every module beside this one, so that a new family is only a new file."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"vlm_lens.adapters.{name}") for name in names]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {
        kind: cls for cls in classes if issubclass(cls, Adapter) for kind in vars(cls).get("model_types", ())
    }
