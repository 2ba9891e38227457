"""`HookedVLM` for a model that runs through nnsight."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import ActivationCache

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.adapters.inside import remote_access
from vlm_lens.adapters.sites import Selector
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.hooks import caching
from vlm_lens.hooks.decorators import PassHook
from vlm_lens.hooks.generation import replies, step_by_step
from vlm_lens.hooks.head import Head
from vlm_lens.hooks.hookable import Hooks
from vlm_lens.hooks.model import HookedVLM
from vlm_lens.hooks.planning import with_earlier
from vlm_lens.hooks.remote.client import Client
from vlm_lens.hooks.remote.hooked import Hooked, Point
from vlm_lens.hooks.remote.packing import pack
from vlm_lens.hooks.remote.route import make_route
from vlm_lens.hooks.remote.runner import RemoteRunner
from vlm_lens.hooks.remote.settings import Remote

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

    def collate(self, items: list[Prepared]) -> Batch:
        return self.adapter.collate(items)

    def tapped(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedModelError("This needs the model's weights here. Load it without `remote`.")

    def forward(self, batch: Batch, **kwargs: Any) -> Float[Tensor, "batch pos vocab"]:
        with self._scoped_edits(batch):
            logits: Tensor = self._send(batch, kwargs)["result"]
        return logits

    def run_with_cache(
        self,
        batch: Batch,
        names_filter: Selector | None = None,
        *,
        incl_bwd: bool = False,
        metric: Callable[[Tensor], Tensor] | None = None,
        device: Any = None,
        remove_batch_dim: bool = False,
        pos_slice: Any = None,
        check_finite: bool = True,
        **kwargs: Any,
    ) -> tuple[Tensor, ActivationCache]:
        """Downloads the logits and the chosen sites whole. `logits_to_keep=1` keeps only the last position's."""
        if incl_bwd:
            raise InputError(NO_BACKWARD)
        if names_filter is None:
            raise InputError(
                "Every site together is too much to download. Name some: "
                "run_with_cache(batch, 'blocks.*.hook_resid_post')."
            )
        cache = caching.Cache(self, batch, names_filter, device, remove_batch_dim, pos_slice, check_finite)
        with self._scoped_edits(batch):
            reply = self._send(batch, kwargs, cached={site.name for site in cache.sites})
        for name, x in reply["cache"].items():
            cache.keep(self.sites[name], "", x)
        return reply["result"], cache.finish(False)

    def generate(
        self,
        batch: Batch,
        max_new_tokens: int = 50,
        *,
        fwd_hooks: Hooks = (),
        return_type: str = "str",
        **settings: Any,
    ) -> Any:
        if return_type not in ("str", "tokens"):
            raise InputError(f"return_type is 'str' or 'tokens', not {return_type!r}.")
        settings = {"do_sample": False, "max_new_tokens": max_new_tokens, **settings}
        with self._checked_hooks(fwd_hooks, ()), self._scoped_edits(batch):
            new = self._send(batch, {}, generate=step_by_step(settings) if self._hooks() else settings)[
                "result"
            ]
        if return_type == "tokens":
            prompts = batch.inputs["input_ids"]
            return torch.cat([prompts.repeat_interleave(len(new) // len(prompts), 0), new], 1)
        eos = settings.get("eos_token_id", self.hf_model.generation_config.eos_token_id)
        texts = [self.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies(new, eos)]
        return texts[0] if len(texts) == 1 else texts

    @contextmanager
    def _checked_hooks(self, fwd_hooks: Hooks, bwd_hooks: Hooks, **options: bool) -> Iterator[None]:
        with self.hooks(fwd_hooks, bwd_hooks, **options):  # the server checks that they fired
            yield

    def _send(self, batch: Batch, kwargs: Any, cached: Any = frozenset(), generate: Any = None) -> Any:
        if kwargs.get("use_cache") or "past_key_values" in kwargs:
            raise InputError("A key cache can't be kept on a server. Use model.generate.")
        hooks = self._hooks()
        written = {name for name in hooks if remote_access(self.sites, self.sites[name]) == "yes"}
        route = make_route(self.hf_model, self.adapter, with_earlier(self.sites, {*hooks, *cached}), written)
        points = {name: Point(self.sites[name], self.hook_dict[name].ctx) for name in hooks}
        packed = {name: pack(x) for name, x in {**batch.inputs, **kwargs}.items()}
        seed = int(torch.randint(2**62, ())) if generate and generate["do_sample"] else 0
        work = {"batch": (packed, batch.samples), "generate": generate, "seed": seed}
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
