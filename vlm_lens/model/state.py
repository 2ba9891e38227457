"""All that a module's output depends on, other than attached code: its weights, settings and active adapters."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_lens.model.checksums import checksums
from vlm_lens.model.patches import LIBRARIES
from vlm_lens.model.placement import offloaded_weight
from vlm_lens.model.wrappers import adapter_parts, is_adapter_layer, modules_in_force

# What a config or a module says of its files, its training or its last call, and not of what it computes.
BOOKKEEPING = frozenset(
    {
        *("_name_or_path", "_commit_hash", "architectures", "dtype", "transformers_version", "use_cache"),
        *("name_or_path", "hf_device_map", "all_tied_weights_keys", "warnings_issued", "peft_config"),
        *("training", "gradient_checkpointing", "rope_deltas", "max_seq_len_cached"),
    }
)

# Within `unchanged`: by a weight's id, the weight (so that the id stays its own) and its checksum.
_read: ContextVar[dict[int, tuple[Tensor, str | None]] | None] = ContextVar("read", default=None)


@dataclass
class State:
    """By the paths that the model has without wrappers. `adapters` has each active one's settings, by layer."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    owners: dict[str, nn.Module] = field(default_factory=dict)  # of each weight
    buffers: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)

    def values(self, name: str) -> Tensor | None:
        """A weight's values, fetched if they are offloaded. None if they are on a server."""
        weight = self.weights[name]
        return offloaded_weight(self.owners[name], name.rpartition(".")[2]) if weight.is_meta else weight

    def checksums(self) -> dict[str, str | None]:
        """Of every weight. A change through `.data` leaves no trace but its values, so all are read."""
        read = _read.get()
        read = {} if read is None else read
        unread = {id(weight): name for name, weight in self.weights.items() if id(weight) not in read}
        held: list[Tensor] = []

        def fetch() -> Iterator[Tensor]:  # one at a time, since offloaded weights don't fit together
            for key, name in unread.items():
                read[key] = (self.weights[name], None)
                if (values := self.values(name)) is not None:
                    held.append(self.weights[name])
                    yield values

        found = checksums(fetch())
        read.update({id(weight): (weight, checksum) for weight, checksum in zip(held, found, strict=True)})
        return {name: read[id(weight)][1] for name, weight in self.weights.items()}

    def digest(self, weights: Mapping[str, str | None]) -> str:
        """A hash of it all, given the weights' checksums. An adapter's name isn't part of it."""
        # Buffers such as rotary frequencies are computed on loading, and machines round them differently.
        buffers = dict(zip(self.buffers, checksums(self.buffers.values(), torch.bfloat16), strict=True))
        return digest([weights, buffers, self.settings, list(self.adapters.values())])


@contextmanager
def unchanged() -> Iterator[None]:
    """A block in which no weight changes, so that each is read once at most."""
    outer = _read.get()
    token = _read.set({} if outer is None else outer)
    try:
        yield
    finally:
        _read.reset(token)


def state_of(model: nn.Module) -> State:
    state = State()
    if (config := getattr(model, "config", None)) is not None:
        state.settings["config"] = config_settings(config.to_dict())
    for path, module in modules_in_force(model):
        if is_adapter_layer(module):
            _add_adapters(state, path, module)
        else:
            _add_module(state, path, module)
    return state


def config_settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(name): config_settings(value) for name, value in config.items() if name not in BOOKKEEPING}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:20]


def _add_module(state: State, path: str, module: nn.Module) -> None:
    prefix = f"{path}." if path else ""
    for name, weight in module._parameters.items():
        if weight is not None:
            state.weights[prefix + name] = weight
            state.owners[prefix + name] = module
    attributes = {name: x for name, x in vars(module).items() if name[0] != "_" and name not in BOOKKEEPING}
    settings = {"class": _class_of(module)}
    for name, value in {**attributes, **module._buffers}.items():
        if isinstance(value, Tensor):
            if not value.is_meta:
                state.buffers[prefix + name] = value
        elif (setting := _setting(value)) is not None and not callable(getattr(type(module), name, None)):
            settings[name] = setting
    state.settings[path] = settings


def _add_adapters(state: State, path: str, layer: nn.Module) -> None:
    for adapter, parts in adapter_parts(layer).items():
        settings = state.adapters.setdefault(adapter, {}).setdefault(path, {})
        prefix = f"{path}.adapter_{list(state.adapters).index(adapter)}"
        for name, part in parts.items():
            if isinstance(part, Tensor):
                state.weights[f"{prefix}.{name}"] = part
                state.owners[f"{prefix}.{name}"] = layer
            elif isinstance(part, nn.Module):
                for inner, module in modules_in_force(part, f"{prefix}.{name}"):
                    _add_module(state, inner, module)
            else:
                settings[name] = _setting(part)


def _class_of(module: nn.Module) -> str:
    """With the code of a user's own class, which a notebook may define again under the same name."""
    kind = type(module)
    code = getattr(kind.forward, "__code__", None)
    if code is None or kind.__module__.partition(".")[0] in (*LIBRARIES, "vlm_lens"):
        return kind.__name__
    return f"{kind.__name__} {digest([code.co_code, code.co_names, _setting(code.co_consts)])}"


def _setting(value: Any) -> Any:
    """As JSON that is the same in every process. None for an object that can't be put so."""
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_setting(part) for part in value]
    if isinstance(value, dict):
        return {str(name): _setting(part) for name, part in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(str(_setting(part)) for part in value)
    if isinstance(value, partial):
        return _setting([value.func, value.args, value.keywords])
    return getattr(value, "__qualname__", None)  # a function, such as an activation
