"""The runner for a model that runs through nnsight: on a server, or for `remote="local"` in this process."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.inside import remote_access
from vlm_lens.engine.edit import PassHook
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan, with_earlier
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.model.additions import attached_code, require_plain_adapters
from vlm_lens.model.calls import Cache, Call
from vlm_lens.model.modes import frozen, uncompiled
from vlm_lens.model.placement import head_of, require_gradients
from vlm_lens.model.runner import Tally
from vlm_lens.model.state import state_of
from vlm_lens.remote.client import Client
from vlm_lens.remote.jobs import Jobs
from vlm_lens.remote.on_server.hook_job import HookJob, Point
from vlm_lens.remote.on_server.pixels import OtherPixelsError
from vlm_lens.remote.on_server.tasks import Greet
from vlm_lens.remote.on_server.trace_job import TraceJob
from vlm_lens.remote.parcels import bytes_of
from vlm_lens.remote.route import end_route_at, make_route
from vlm_lens.remote.settings import Remote, with_budget
from vlm_lens.storage.interrupts import uninterrupted

NO_BACKWARD = "Backward hooks can't run on a server. Use a probe with needs_grad=True, on a trusted one."


class RemoteRunner:
    """A `Runner` that sends jobs. `model` gives the structure, and as a rule has no weights."""

    device = torch.device("cpu")

    def __init__(
        self,
        model: Any,
        adapter: Adapter,
        points: dict[str, Any],
        remote: Remote,
        revision: str | None = None,
    ) -> None:
        self.model = model
        self.adapter = adapter
        self.points = points
        remote = with_budget(remote, sum(weight.numel() for weight in model.parameters()))
        self.remote: Remote | None = remote
        self.client = Client(model, adapter, remote, revision)
        self.checkpoints = remote.folder if self.client.server else None

    @property
    def dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def head(self) -> Head:
        if self.client.server:
            raise UnsupportedModelError(
                "This model's weights are on the server. Use ctx.unembed or ctx.unembed_rows inside a probe."
            )
        return head_of(self.model, self.adapter)

    @cached_property
    def has_gradients(self) -> bool:
        return not self.client.call(Greet(), None)

    def __repr__(self) -> str:
        return f"on {self.client.server.host if self.client.server else 'nnsight, in this process'}"

    def run(self, plan: Plan, batches: Iterable[Batch], tally: Tally) -> None:
        if hooks := self._hooks():
            raise InputError(
                f"A hook is attached at {min(hooks)}, and hooks don't go with probes to a server. Pass it as "
                "edits=[...], or call model.reset_hooks()."
            )
        if plan.needs_grad and not self.client.server:
            require_gradients(self.model)
        with self._as_served(), frozen(self.model, plan.needs_grad):
            jobs = Jobs(self.client, plan, batches, tally.may_export, tally.tell)
            with closing(iter(jobs)) as replies:  # so that an error here ends the upload ahead
                for reply, passes in replies:
                    with uninterrupted():
                        tally.states.update(plan.merge(tally.states, reply["states"]))
                        tally.exported = reply["exported"]
                        tally.advance(passes)

    def forward(self, call: Call, cache: Cache | None = None) -> Tensor:
        if cache and cache.metric:
            raise InputError(NO_BACKWARD)
        if cache and cache.names_filter is None:
            raise InputError(
                "Every site together is too much to download. Name some: "
                "run_with_cache(batch, 'blocks.*.hook_resid_post')."
            )
        reply = self._send(call, {site.name for site in cache.sites} if cache else set())
        if cache:
            for name, x in reply["cache"].items():
                cache.keep(self.adapter.sites[name], x)
        output: Tensor = reply["result"]
        return output

    def generate(self, call: Call, settings: dict[str, Any]) -> Tensor:
        new = self._send(call, set(), settings)["result"]
        prompts = call.batch.inputs["input_ids"]
        return torch.cat([prompts.repeat_interleave(len(new) // len(prompts), 0), new], 1)

    def trace(self, call: Call, job: TraceJob) -> dict[str, Any]:
        with self._as_served():
            return dict(self._call(job, {}, call))

    def _send(self, call: Call, cached: Collection[str], generate: dict[str, Any] | None = None) -> Any:
        if call.inputs.get("use_cache"):
            raise InputError("A key cache can't be kept on a server. Use model.generate.")
        sites = self.adapter.sites
        hooks = {name: some for name, some in self._hooks().items() if name not in call.unreached}
        written = {name for name in hooks if remote_access(sites, sites[name]) == "yes"}
        route = make_route(self.model, self.adapter, with_earlier(sites, {*hooks, *cached}), written)
        if call.stop:
            end_route_at(route, call.stop)
        points = {name: Point(sites[name], self.points[name].ctx) for name in hooks}
        work = {
            "generate": generate,
            "seed": int(torch.randint(2**62, ())) if generate and generate["do_sample"] else 0,
            "stop": call.stop and call.stop.name,
            "unreached": sorted(call.unreached),
        }
        with self._as_served():
            reply = self._call(HookJob(route, hooks, points, set(cached)), work, call)
        for name, ctx in reply["ctx"].items():
            self.points[name].ctx.update(ctx)
        return reply

    def _call(self, job: HookJob | TraceJob, work: dict[str, Any], call: Call) -> Any:
        parcel = self.client.packer().pack(call.batch, call.inputs)
        try:
            return self.client.call(job, {**work, "batch": parcel.packed}, bytes_of([parcel]))
        except OtherPixelsError:  # after which the client packs no files
            return self._call(job, work, call)

    @contextmanager
    def _as_served(self) -> Iterator[None]:
        """Refuses changes to the model that a server would run without."""
        require_plain_adapters(self.model)
        if self.client.server:
            adapters = [f"the adapter {name!r}" for name in state_of(self.model).adapters]
            if added := [*attached_code(self.model), *adapters]:
                raise InputError(
                    f"The model has {added[0]}, and a server would run without it. Remove it, or run the model here."
                )
        with uncompiled(self.model):
            yield

    def _hooks(self) -> dict[str, list[Any]]:
        """By site, what the server is to call."""
        if any(point.bwd_hooks for point in self.points.values()):
            raise InputError(NO_BACKWARD)
        hooked = {name: point.fwd_hooks for name, point in self.points.items() if point.fwd_hooks}
        return {
            name: [_for_server(handle.user_hook) for handle in handles] for name, handles in hooked.items()
        }


def _for_server(hook: Any) -> Any:
    if not isinstance(hook, PassHook):
        return hook
    if hook.engine.plan.readers:
        raise InputError(
            "A probe's hooks can't bring values back from a server. Run it with model.probe(...)."
        )
    return hook.engine.plan
