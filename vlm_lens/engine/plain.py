"""What crosses the wire and goes into checkpoints: JSON and tensors, and pixels as bytes."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.tokens import Patches
from vlm_lens.errors import InputError


def flatten(value: Any, tensors: list[Tensor]) -> Any:
    """`value` as JSON, with its tensors moved to the end of `tensors`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.coalesce()
            return {"sparse": flatten([value.indices(), value.values(), list(value.shape)], tensors)}
        # A copy, or a view would bring all that it is a view of.
        tensors.append(value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))
        return {"tensor": len(tensors) - 1}
    if type(value).__module__ == "numpy" and value.dtype.kind in "biuf":
        return {"numpy": flatten(torch.tensor(value.copy()), tensors)}
    if isinstance(value, Patches):
        return {"patches": flatten(vars(value), tensors)}
    # By exact type: a subclass that came back as its base could merge in another way.
    kind = "tuple" if type(value) is torch.Size else type(value).__name__
    if type(value) in (dict, Counter, OrderedDict):
        return {kind: [[flatten(key, tensors), flatten(item, tensors)] for key, item in value.items()]}
    if type(value) in (list, tuple, set, torch.Size):
        return {kind: [flatten(item, tensors) for item in value]}
    raise InputError(
        f"A {type(value).__name__} can't go into a checkpoint or come back from a server. Keep a probe's state in "
        "tensors, numpy arrays, numbers, text, lists, tuples, sets, Counters and plain dicts."
    )


def unflatten(tree: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "sparse":
        return torch.sparse_coo_tensor(*unflatten(content, tensors), check_invariants=True)
    if kind == "numpy":
        return unflatten(content, tensors).numpy()[()]
    if kind == "patches":
        fields = unflatten(content, tensors)
        return Patches(len(fields["boxes"]), **fields)
    if mapping := {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}.get(kind):
        return mapping({unflatten(key, tensors): unflatten(item, tensors) for key, item in content})
    return {"list": list, "tuple": tuple, "set": set}[kind](unflatten(item, tensors) for item in content)


def size_of(value: Any) -> int:
    """Roughly, the bytes in a state."""
    if isinstance(value, Tensor):
        return (value._nnz() * 4 if value.is_sparse else value.numel()) * value.element_size()
    if isinstance(value, Patches):
        return size_of(vars(value))
    if isinstance(value, dict):
        return size_of(list(value.values()))
    if isinstance(value, list | tuple | set):
        return sum(size_of(item) for item in value)
    return len(value) if isinstance(value, str | bytes) else 8


def unpack(packed: Any) -> Any:
    """Undoes `packing.pack`, to the bit."""
    if not isinstance(packed, dict):
        return packed
    channels = []
    for data, dtype, shape, palette in packed["channels"]:
        codes = torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)
        for axis in range(-min(codes.ndim, 2), 0):
            codes = codes.cumsum(axis, dtype=codes.dtype)  # wraps around, as the steps did
        channels.append(palette[codes.long()])
    return channels[0] if len(channels) == 1 else torch.stack(channels, -3)
