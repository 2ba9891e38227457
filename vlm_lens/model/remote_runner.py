"""`HookedVLM` for a model that runs through nnsight."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.inside import remote_access
from vlm_lens.engine.head import Head
from vlm_lens.engine.resolve import with_earlier
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.model import caching
from vlm_lens.model.calls import Call
from vlm_lens.model.decorators import PassHook
from vlm_lens.model.hook_calls import Hooks
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.remote.client import Client
from vlm_lens.remote.jobs import RemoteRunner
from vlm_lens.remote.on_server.hook_job import Hooked, Point
from vlm_lens.remote.packing import pack
from vlm_lens.remote.route import end_route_at, make_route
from vlm_lens.remote.settings import Remote

NO_BACKWARD = "Backward hooks can't run on a server. Use a probe with needs_grad=True, on a trusted one."


class RemoteVLM(HookedVLM):
    """Made by `vl.load(name, remote=...)`. `hf_model` gives the structure, and as a rule has no weights."""

    remote: Remote

    def __init__(
        self, hf_model: nn.Module, adapter: Adapter, remote: Remote, revision: str | None = None
    ) -> None:
        super().__init__(hf_model, adapter)
        self.remote, self.client = remote, Client(hf_model, adapter, remote, revision)
        self.runner = RemoteRunner(self.client, self._refuse_hooks)

    @property
    def head(self) -> Head:
        if self.hf_model.device.type == "meta":
            raise UnsupportedModelError(
                "This model's weights are on the server. Use ctx.unembed or ctx.unembed_rows inside a probe."
            )
        return super().head

    def tapped(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedModelError("This needs the model's weights here. Load it without `remote`.")

    _cache_device = None

    def _run(self, batch: Batch, call: Call) -> Tensor:
        output: Tensor = self._send(batch, call)["result"]
        return output

    def _fill(self, cache: caching.Cache, call: Call, metric: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Downloads the logits and the chosen sites whole. `logits_to_keep=1` keeps only the last position's."""
        if metric:
            raise InputError(NO_BACKWARD)
        if not cache.named:
            raise InputError(
                "Every site together is too much to download. Name some: "
                "run_with_cache(batch, 'blocks.*.hook_resid_post')."
            )
        reply = self._send(call.batch, call, cached={site.name for site in cache.sites})
        for name, x in reply["cache"].items():
            cache.keep(self.sites[name], "", x)
        output: Tensor = reply["result"]
        return output

    def _generate(self, batch: Batch, settings: dict[str, Any]) -> Tensor:
        new = self._send(batch, Call(self.adapter, batch), generate=settings)["result"]
        prompts = batch.inputs["input_ids"]
        return torch.cat([prompts.repeat_interleave(len(new) // len(prompts), 0), new], 1)

    def _check_effect(self, hooks: Hooks, unreached: Collection[str]) -> None:
        """The server has checked."""

    def _send(self, batch: Batch, call: Call, cached: Collection[str] = (), generate: Any = None) -> Any:
        if call.inputs.get("use_cache"):
            raise InputError("A key cache can't be kept on a server. Use model.generate.")
        hooks = {name: some for name, some in self._hooks().items() if name not in call.unreached}
        written = {name for name in hooks if remote_access(self.sites, self.sites[name]) == "yes"}
        route = make_route(self.hf_model, self.adapter, with_earlier(self.sites, {*hooks, *cached}), written)
        if call.stop:
            end_route_at(route, call.stop)
        points = {name: Point(self.sites[name], self.hook_dict[name].ctx) for name in hooks}
        packed = {name: pack(x) for name, x in {**batch.inputs, **call.inputs}.items()}
        seed = int(torch.randint(2**62, ())) if generate and generate["do_sample"] else 0
        work = {"batch": (packed, batch.samples), "generate": generate, "seed": seed}
        work |= {"stop": call.stop and call.stop.name, "unreached": sorted(call.unreached)}
        reply = self.client.call(Hooked(route, hooks, points, set(cached)), work)
        for name, ctx in reply["ctx"].items():
            self.hook_dict[name].ctx.update(ctx)
        return reply

    def _hooks(self) -> dict[str, list[Any]]:
        if any(point.bwd_hooks for point in self.hook_dict.values()):
            raise InputError(NO_BACKWARD)
        hooked = {name: point.fwd_hooks for name, point in self.hook_dict.items() if point.fwd_hooks}
        return {
            name: [_travelling(handle.user_hook) for handle in handles] for name, handles in hooked.items()
        }

    def _refuse_hooks(self) -> None:
        if hooks := self._hooks():
            raise InputError(
                f"A hook is attached at {min(hooks)}, and hooks don't go with probes to a server. Pass it as "
                "edits=[...], or call model.reset_hooks()."
            )

    def __repr__(self) -> str:
        where = self.client.server.host if self.client.server else "nnsight, in this process"
        return f"{super().__repr__().rpartition(', ')[0]}, on {where})"


def _travelling(hook: Any) -> Any:
    if not isinstance(hook, PassHook):
        return hook
    if hook.engine.plan.readers:
        raise InputError(
            "A probe's hooks can't bring values back from a server. Run it with model.probe(...)."
        )
    return hook.engine.plan
