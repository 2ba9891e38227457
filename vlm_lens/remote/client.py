"""One job's way to the model and back: on a server, or for `remote="local"` in this process."""

from __future__ import annotations

import copy
import io
import linecache
import re
import warnings
from functools import cached_property
from typing import Any

import torch
from nnsight import TransformersModel
from nnsight.schema.request import RequestModel
from nnsight.tracing import tracer as tracing
from torch import nn

from vlm_lens import errors
from vlm_lens.adapters.base import Adapter
from vlm_lens.engine.plain import unflatten
from vlm_lens.remote import shipping
from vlm_lens.remote.check import quote
from vlm_lens.remote.internals import list_persistent_objects
from vlm_lens.remote.server import TASK, TOO_LARGE, Server, TooLarge
from vlm_lens.remote.settings import LOCAL, Remote

SHIPPED_FILE = re.compile(r"\[.*?:\d+\] (.*)")  # how nnsight names the file of a function that it rebuilt
OUR_FOLDER = errors.__file__.rpartition("errors.py")[0]


class Client:
    """`jobs`, `bytes_up` and `bytes_down` count what it has sent and received."""

    def __init__(self, model: Any, adapter: Adapter, settings: Remote, revision: str | None = None) -> None:
        self.model = model
        self.adapter = adapter
        self.settings = settings
        name = adapter.config.name_or_path
        self.server = None if settings.host == LOCAL else Server(settings, name, revision)
        self.jobs = self.bytes_up = self.bytes_down = 0
        self.wanted_dtype: torch.dtype | None = None

    @property
    def traced(self) -> Any:
        """nnsight changes what it wraps, so it gets a twin that shares the weights and owns the rest."""
        return self._twin if self.server else self._wrap()  # here, the user may since have moved the model

    @cached_property
    def _twin(self) -> Any:
        return self._wrap()

    def _wrap(self) -> Any:
        model = self.model
        twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
        twin.eval()
        processor = copy.copy(self.adapter.processor)
        for name in processor.get_attributes():  # it marks these too, and their settings are in a run's key
            setattr(processor, name, copy.copy(getattr(processor, name)))
        return TransformersModel(twin, task=TASK, processor=processor, device=model.device)

    @property
    def layout(self) -> dict[str, Any]:
        adapter = self.adapter
        embedding = self.model.get_input_embeddings()
        names = [name for name in adapter.sequence_inputs if name != "input_ids"]
        return {
            "head": adapter.head,
            "norm": adapter.final_norm,
            "embedding": next(path for path, module in self.model.named_modules() if module is embedding),
            "softcap": adapter.softcap,
            "d_model": adapter.d_model,
            "generation": dict(sorted(self.model.generation_config.to_diff_dict().items())),
            "pad": adapter.processor.tokenizer.pad_token_id or 0,
            "reply_fill": {name: adapter.reply_fill.get(name) for name in names},
        }

    def call(self, task: Any, work: Any) -> Any:
        """What `task.run(served, work)` returns on the server."""
        traced = self.traced
        blob = shipping.make_request(traced, self.layout, task, work)
        self.jobs += 1
        self.bytes_up += len(blob)
        if self.server:
            env = {"attn_implementation": traced.attn_implementation}  # or the last user's choice would stand
            tree, tensors = self.server.run(blob, env)
        else:
            tree, tensors = run_here(traced, blob)
        self.bytes_down += len(str(tree)) + sum(x.nbytes for x in tensors)
        reply = unflatten(tree, tensors)
        if "error" in reply:
            raise _error(**reply["error"])
        self.adopt(reply["dtype"])
        return reply["value"]

    def adopt(self, name: str) -> None:
        """The server chooses the dtype. The weightless model takes it on, so that provenance tells the truth."""
        dtype = getattr(torch, name.removeprefix("torch."))
        if self.wanted_dtype not in (None, dtype):
            warnings.warn(f"The server holds this model in {dtype}, not {self.wanted_dtype}.", stacklevel=2)
        self.wanted_dtype = None
        if self.server and self.model.dtype != dtype:
            nn.Module.to(self.model, dtype)


def run_here(traced: Any, blob: bytes) -> Any:
    """As a trusted server does it. nnsight's own simulation would run the originals, not what was shipped."""
    lines = dict(linecache.cache)
    tracer = RequestModel.deserialize(blob, list_persistent_objects(traced), compress=True)
    block = tracer.info.code.co_filename  # whose cached text has just been replaced by the block's alone
    linecache.cache.pop(block)
    linecache.cache.update({block: lines[block]} if block in lines else {})
    tracing.inc()
    try:
        tracer.execute(tracer.info.code)
    finally:
        tracing.dec()
    file = io.BytesIO()
    torch.save(tracer.info.frame.f_locals["reply"], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _error(kind: str, ours: bool, message: str, frames: list[tuple[str, int]]) -> Exception:
    if ours:
        error: Exception = getattr(errors, kind, errors.RemoteError)(message)
        return error
    if TOO_LARGE.search(f"{kind} {message}"):
        return TooLarge(message)
    shipped = [(found[1], line) for name, line in frames if (found := SHIPPED_FILE.fullmatch(name))]
    own = [frame for frame in shipped if not frame[0].startswith(OUR_FOLDER)] or shipped
    where = "".join(f"{quote(*frame)}\n" for frame in own[-3:])
    hint = "\nYour own tensors arrive on the CPU. Move them with .to(x.device)." * ("same device" in message)
    return errors.RemoteError(f"Code that ran beside the model failed:\n{where}{kind}: {message}{hint}")
