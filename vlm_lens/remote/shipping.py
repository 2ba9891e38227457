"""Turns a job into nnsight's request: code goes as source, since the server lacks it, and pixels as bytes."""

from __future__ import annotations

import io
import pickle
import tempfile
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import nnsight
import pandas as pd
import torch
import zstandard
from nnsight.intervention import serialization
from nnsight.tracing.backend import Backend
from torch import Tensor

from vlm_lens.errors import TravelError
from vlm_lens.remote.check import Source, check_class, check_methods, is_foreign, on_server
from vlm_lens.remote.internals import reduce_class, reduce_function
from vlm_lens.remote.on_server.tasks import serve

SMALL = 1024  # elements


class Shipper(serialization.CustomCloudPickler):  # type: ignore[misc]
    """nnsight's pickler, which checks all that it sends by value and needs no package to be registered."""

    def reducer_override(self, value: Any) -> Any:
        # A lambda or an inner function has "<" in its name, by which no server can find it.
        if isinstance(value, FunctionType) and ("<" in value.__qualname__ or not on_server(value.__module__)):
            return _reduce_function(value)
        if isinstance(value, type) and not on_server(value.__module__):
            check_class(value)
            return reduce_class(value)
        if isinstance(value, MethodType):
            check_methods(type(value.__self__), (value.__name__,))
        elif not on_server(module := type(value).__module__) and not is_foreign(module):
            check_methods(type(value))
        return super().reducer_override(value)


def make_request(model: Any, layout: dict[str, Any], task: Any, work: Any) -> bytes:
    """The compressed body of a request whose saved `reply` is what `tasks.serve` returns."""
    backend = _Capture()
    with model.session(backend=backend):
        reply = nnsight.save(serve(model, layout, task, work))  # noqa: F841
    return backend.blob


def serialise(value: Any) -> bytes:
    """Pickled and compressed, by way of a file: a job may be a gigabyte, and its length must come first."""
    result = io.BytesIO()
    with tempfile.SpooledTemporaryFile(2**24) as raw:
        try:
            Shipper(raw, protocol=serialization.DEFAULT_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TravelError(
                f"Something that a probe, edit or sample holds can't go to a server: {error}. Keep to tensors, "
                "numbers, text, containers, and plain functions and classes."
            ) from None
        length = raw.tell()
        raw.seek(0)
        zstandard.ZstdCompressor(level=3).copy_stream(raw, result, size=length)
    return result.getvalue()


def compressed_size(value: Any) -> int:
    """What it adds to a job that already holds the code of its classes."""
    try:
        return len(zstandard.compress(cloudpickle.dumps(value)))
    except (pickle.PicklingError, TypeError, AttributeError):
        return len(serialise(value))  # which says what is wrong


class _Capture(Backend):  # type: ignore[misc]
    blob = b""

    def __call__(self, tracer: Any) -> None:
        frame = tracer.info.frame
        block = serialization.reduce_block(tracer.node, frame.f_globals, dict(frame.f_locals))
        self.blob = serialise((tracer, block))


def _reduce_function(function: FunctionType) -> tuple[Any, ...]:
    if is_foreign(function.__module__):
        raise TravelError(
            f"{function.__module__}.{function.__qualname__} can't go to a server, which may lack its package. "
            "If that is plain Python of your own, pass it to nnsight.register."
        )
    source = Source(function)
    names = {name: _used_part(source, name, value) for name, value in source.names.items()}
    return reduce_function(function, source.text, source.line, names)


def _used_part(source: Source, name: str, value: Any) -> Any:
    """Of a module that the server lacks, only what the function takes from it: `vl.stats.cka`, not all of `vl`."""
    if not isinstance(value, ModuleType) or on_server(value.__name__):
        return value
    part = SimpleNamespace()
    for node, chain in source.attributes(name):
        found = value
        holder = part
        for attribute in chain:
            found = getattr(found, attribute)
            if not isinstance(found, ModuleType) or on_server(found.__name__):
                setattr(holder, attribute, found)
                break
            holder = vars(holder).setdefault(attribute, SimpleNamespace())
        else:
            raise source.refuse(
                node, f"passes the module {found.__name__} around. Name what you need from it"
            )
    return part


def pack(x: Any) -> Any:
    """Normalised pixels still take only 256 values a channel, so they go as bytes and a table of those values.

    This needs no knowledge of any processor, and loses nothing. Other tensors go as they are.
    """
    if not isinstance(x, Tensor):
        return x
    x = x.detach().cpu().contiguous()
    if x.numel() < SMALL or x.dtype not in (torch.float32, torch.int64):
        return x.clone()
    channels = [_indexed(part) for part in (x.unbind(-3) if x.ndim >= 3 and x.shape[-3] == 3 else [x])]
    return {"channels": channels} if all(channels) else x.clone()


def _indexed(x: Tensor) -> tuple[bytes, torch.dtype, torch.Size, Tensor] | None:
    bits = x.flatten().view(torch.int32 if x.is_floating_point() else x.dtype)
    codes, values = (torch.from_numpy(part) for part in pd.factorize(bits.numpy()))
    if len(values) > 2**15:
        return None
    palette, order = values.view(x.dtype).sort()  # so that neighbouring pixels get like codes, and compress
    rank = order.argsort().to(torch.uint8 if len(values) <= 256 else torch.int16)
    steps = rank[codes].reshape(x.shape)
    for axis in range(-min(x.ndim, 2), 0):  # enlarged photos are smooth, so steps compress better than values
        steps = steps.diff(dim=axis, prepend=torch.zeros_like(steps.narrow(axis, 0, 1)))
    # As bytes, which a pickler writes without keeping a copy.
    return steps.numpy().tobytes(), steps.dtype, x.shape, palette
