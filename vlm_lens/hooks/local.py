"""Runs a plan on a model whose weights are here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.hooks.engine import Pass
from vlm_lens.hooks.generation import replies
from vlm_lens.hooks.plan import Plan, States

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM


class _Finished(Exception):
    """Leaves the forward pass once no site is pending."""


class LocalRunner:
    def __init__(self, model: HookedVLM) -> None:
        self.model = model

    def run(
        self, plan: Plan, batches: Iterable[Batch], advance: Callable[[int], Any], export: bool = False
    ) -> States:
        """States for all the batches. `advance` is told of samples as they are finished."""
        states: States = {}
        for batch in batches:
            engine = Pass(plan, batch.samples, self.model.head)
            with torch.set_grad_enabled(plan.needs_grad), frozen(self.model.hf_model, plan.needs_grad):
                if plan.generate is None:
                    self._forward(engine, batch)
                    engine.finish(states)
                else:
                    engine.finish(states, self._generate(engine, batch))
            advance(len(batch))
        return plan.export(states) if export else states

    def _forward(self, engine: Pass, batch: Batch) -> None:
        def visit(site: Site, x: Any, step: int) -> Tensor | None:
            edited = engine.visit(site, x, step)
            if engine.plan.early_stop and not engine.pending:
                raise _Finished
            return edited

        with self.model.tapped(batch, engine.plan.sites, visit, engine.writes), suppress(_Finished):
            self.model.hf_model(**batch.inputs, use_cache=False, logits_to_keep=1)

    def _generate(self, engine: Pass, batch: Batch) -> list[Tensor]:
        model, settings = self.model.hf_model, dict(engine.plan.generate or {})
        seed = settings.pop("seed", 0)
        with (
            self.model.tapped(batch, engine.plan.sites, engine.visit, engine.writes),
            torch.random.fork_rng(enabled=bool(settings["do_sample"])),
        ):
            if settings["do_sample"]:  # such batches hold one sample
                torch.manual_seed((batch.samples[0].key + seed) % 2**63)
            ids = model.generate(**batch.generation_inputs, **settings)
        eos = settings.get("eos_token_id", model.generation_config.eos_token_id)
        return replies(ids[:, batch.inputs["input_ids"].shape[1] :], eos)


@contextmanager
def frozen(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Without gradients for weights, autograd keeps nothing of what comes before the first site that asks."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad] if enabled else []
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
