"""Turns a job into nnsight's request: our code and the user's go as source, since the server has neither."""

from __future__ import annotations

import io
import pickle
import tempfile
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import nnsight
import zstandard
from cloudpickle.cloudpickle import _dynamic_class_reduce
from nnsight.intervention import serialization
from nnsight.tracing.backend import Backend

from vlm_lens.errors import TravelError
from vlm_lens.remote.check import Source, check_class, check_methods, is_foreign, on_server
from vlm_lens.remote.on_server.tasks import serve


class Shipper(serialization.CustomCloudPickler):  # type: ignore[misc]
    """nnsight's pickler, which checks all that it sends by value and needs no package to be registered."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=serialization.DEFAULT_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not (_by_name(value) and on_server(value.__module__)):
            return _function(value)
        if isinstance(value, type) and not on_server(value.__module__):
            check_class(value)
            make, arguments, state, *rest = _dynamic_class_reduce(value)
            # Without its tracking id, a class that is rebuilt in this process can't overwrite the original.
            return (make, (*arguments[:-2], None, arguments[-1]), state, *rest)
        if isinstance(value, MethodType):
            check_methods(type(value.__self__), (value.__name__,))
        elif not on_server(module := type(value).__module__) and not is_foreign(module):
            check_methods(type(value))
        return super().reducer_override(value)


def request(model: Any, layout: dict[str, Any], task: Any, work: Any) -> bytes:
    """The compressed body of a request whose saved `reply` is what `tasks.serve` returns."""
    backend = _Serialise()
    with model.session(backend=backend):
        reply = nnsight.save(serve(model, layout, task, work))  # noqa: F841
    return backend.blob


def dump(value: Any, file: Any, kind: type[Shipper] = Shipper) -> None:
    try:
        kind(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TravelError(
            f"Something that a probe, edit or sample holds can't go to a server: {error}. Keep to tensors, "
            "numbers, text, containers, and plain functions and classes."
        ) from None


def compressed(value: Any) -> bytes:
    """By way of a nameless file: a job may be a gigabyte, and the server wants its length before its data."""
    result = io.BytesIO()
    with tempfile.SpooledTemporaryFile(2**24) as raw:
        dump(value, raw)
        length = raw.tell()
        raw.seek(0)
        zstandard.ZstdCompressor(level=3).copy_stream(raw, result, size=length)
    return result.getvalue()


class _Serialise(Backend):  # type: ignore[misc]
    blob = b""

    def __call__(self, tracer: Any) -> None:
        frame = tracer.info.frame
        block = serialization.reduce_block(tracer.node, frame.f_globals, dict(frame.f_locals))
        self.blob = compressed((tracer, block))


def _by_name(function: FunctionType) -> bool:
    return "<" not in function.__qualname__


def _function(function: FunctionType) -> tuple[Any, ...]:
    if is_foreign(function.__module__):
        raise TravelError(
            f"{function.__module__}.{function.__qualname__} can't go to a server, which may lack its package. "
            "If that is plain Python of your own, pass it to nnsight.register."
        )
    source = Source(function)
    names = {name: _used_part(source, name, value) for name, value in source.names.items()}
    code, defaults = source.code, (function.__defaults__, function.__kwdefaults__)
    arguments = (source.text, code.co_name, *defaults, None, code.co_filename, source.line)
    return (serialization._load_function, arguments, names, None, None, serialization._fill)


def _used_part(source: Source, name: str, value: Any) -> Any:
    """Of a module that the server lacks, only what the function takes from it: `vl.stats.cka`, not all of `vl`."""
    if not isinstance(value, ModuleType) or on_server(value.__name__):
        return value
    part = SimpleNamespace()
    for node, chain in source.attributes(name):
        found, holder = value, part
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
