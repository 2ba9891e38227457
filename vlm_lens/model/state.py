"""All that a module's output depends on, other than attached code: its weights, settings and active adapters."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Int64
from torch import Tensor, nn

from vlm_lens.model.additions import LIBRARIES, adapter_parts, is_adapter_layer, modules_in_force
from vlm_lens.model.placement import offloaded_weight, parts_of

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
# Words are summed in this many lanes. It is prime, so that rows or columns that change places change lanes.
LANES = 8191
CHUNK = 8 * LANES * 512  # values that are rounded at a time, which bounds the memory that is needed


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


def checksums(tensors: Iterable[Tensor], rounded_to: torch.dtype | None = None) -> list[str]:
    """One for each tensor. The sums are of integers, so they are the same on every device.

    Args:
        tensors: Any tensors that hold values, quantised ones too.
        rounded_to: A dtype to which floats are rounded first.
    """
    shapes = []
    sums = []
    for tensor in tensors:
        shapes.append(list(tensor.shape))
        sums.append([_sum(chunk, rounded_to) for part in parts_of(tensor) for chunk in _chunks(part)])
    values = iter(_read_back([total for totals in sums for total in totals]))
    texts = [str([shape, [next(values) for _ in totals]]) for shape, totals in zip(shapes, sums, strict=True)]
    return [hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts]


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    plain = tensor.detach().as_subclass(Tensor)
    return torch.split(plain.reshape(-1).contiguous(), CHUNK)


def _sum(chunk: Tensor, rounded_to: torch.dtype | None) -> Int64[Tensor, ""]:
    if rounded_to is not None and chunk.is_floating_point():
        chunk = chunk.to(rounded_to)
    # A processor reads eight rows at a time twice as fast as all of them at once.
    words = _fold(_words(chunk), rows=8)
    words = _fold(words, rows=len(words) // LANES)
    # Without the shift, two changes of a word's top bit, which is a float's sign, would cancel.
    return ((words ^ (words >> 32)) * _multipliers(words.device)[: len(words)]).sum()


def _fold(words: Int64[Tensor, " word"], rows: int) -> Int64[Tensor, " fewer"]:
    """Sums each `rows` rows of lanes into one. What is left over follows as it is."""
    if rows < 2 or len(words) < rows * LANES:
        return words
    whole = len(words) - len(words) % (rows * LANES)
    return torch.cat([words[:whole].view(-1, rows, LANES).sum(1).flatten(), words[whole:]])


def _words(chunk: Tensor) -> Int64[Tensor, " word"]:
    if not len(chunk):
        return chunk.long()
    data = chunk.view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64)


@cache
def _multipliers(device: torch.device) -> Int64[Tensor, " lane"]:
    """Odd numbers without a pattern, which no release of torch can change."""
    noise = bytearray(hashlib.shake_256(b"vlm_lens").digest(16 * LANES))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)


def _read_back(sums: list[Tensor]) -> list[int]:
    """Waits for each device only once."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for total in sums:
        by_device.setdefault(total.device, []).append(total)
    values = {device: iter(torch.stack(totals).tolist()) for device, totals in by_device.items()}
    return [next(values[total.device]) for total in sums]
