"""Stand-ins for accelerators, on a machine that has none.

Within `FakeDevices()`, tensors can be sent to "cuda:N" or "mps". They stay in ordinary memory, but report that
device and follow its rules: no operation mixes devices, numpy can't read them, and "mps" has no float64. This
finds misplaced tensors. It says nothing of a real device's kernels.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MOVES = {"to", "cpu", "cuda", "type_as"}
# These take their other arguments from any device, or only look at their shapes.
TOLERANT = {"copy_", "expand_as", "view_as", "reshape_as", "__set__", "_has_compatible_shallow_copy_type"}


class DeviceRuleError(AssertionError):
    """Not a RuntimeError, which the code under test might catch."""


def _storage(x):
    while torch._C._functorch.is_batchedtensor(x):  # transformers builds some masks under vmap
        x = torch._C._functorch.get_unwrapped(x)
    return (x._values() if x.is_sparse else x).untyped_storage()


def place_of(x):
    with torch._C.DisableTorchFunction():
        if x.is_meta:
            return x.device
        return getattr(_storage(x), "place", CPU)


def _put(x, place):
    if place.type == "mps" and x.dtype in (torch.float64, torch.complex128):
        raise DeviceRuleError("MPS has no float64.")
    if not x.is_meta:  # the mark is on the storage, so views share it
        _storage(x).place = place
    return x


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


def _tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


class FakeDevices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return place_of(args[0]) if func == Tensor.device.__get__ else func(*args)
        if name in MOVES:
            return self._move(name, *args, **kwargs)
        if name in ("numpy", "__array__") and place_of(args[0]) != CPU:
            raise DeviceRuleError(f"numpy can't read a tensor on {place_of(args[0])}.")
        if name in TOLERANT or name in ("_parse_to", "device", "backward"):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            with self:  # so that backward hooks see the devices too
                grads = torch.overrides.redispatch_function(func, types, args, kwargs)
            pairs = zip(grads, _tensors(args[1]), strict=True)
            return tuple(g if g is None else _put(g.clone(), place_of(x)) for g, x in pairs)
        if kwargs.get("device") is not None:
            place = _named(kwargs["device"])
            kwargs["device"] = place if place.type == "meta" else CPU
        else:
            place = self._common(name, args, kwargs)
        if place != CPU and kwargs.get("generator") is not None:
            raise DeviceRuleError(f"{name} on {place} was given a generator on the CPU.")
        result = func(*args, **kwargs)
        if name == "as_tensor" and isinstance(args[0], Tensor) and place_of(args[0]) != place:
            result = result.clone()
        for x in _tensors(result) if place != CPU else ():
            _put(x, place)
        return result

    def _common(self, name, args, kwargs):
        if name in ("__getitem__", "__setitem__"):  # indices may be on the CPU, but not on another device
            own = place_of(args[0])
            places = {own} | {place_of(x) for x in _tensors(args[1])} - {CPU}
            if any(
                isinstance(part, Tensor | list) for part in tree_leaves(args[1], lambda x: type(x) is list)
            ):
                places |= {place_of(x) for x in _tensors(args[2:]) if x.numel() > 1}
        else:  # a number on the CPU goes with anything, except in a stack
            found = _tensors(args, kwargs)
            places = {place_of(x) for x in found if x.ndim or place_of(x) != CPU or name == "stack"}
        if len(places) > 1:
            raise DeviceRuleError(f"{name} mixes tensors on {sorted(map(str, places))}.")
        return places.pop() if places else CPU

    def _move(self, name, x, *args, copy=False, **kwargs):
        source = place = place_of(x)
        dtype = kwargs.get("dtype") or x.dtype
        for argument in (*args, kwargs.get("device"), {"cpu": "cpu", "cuda": "cuda"}.get(name)):
            if isinstance(argument, Tensor):
                place, dtype = place_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif argument is not None and not isinstance(argument, bool):
                place = _named(argument)
        if "meta" in (place.type, source.type):
            return x.to(place if place.type == "meta" else CPU, dtype)
        if source.type == "mps" and dtype == torch.float64:
            raise DeviceRuleError("MPS has no float64: move to the CPU first, then convert.")
        layout = kwargs.get("memory_format", torch.preserve_format)
        return _put(x.to(dtype, copy=copy or place != source, memory_format=layout), place)
