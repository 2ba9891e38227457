"""Runs a plan on a model whose weights are here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.generation import replies
from vlm_lens.engine.plan import Plan, States
from vlm_lens.engine.sweep_pass import SweepPlan, repeated
from vlm_lens.model.placement import require_gradients
from vlm_lens.model.reuse import replaying
from vlm_lens.storage.interrupts import uninterrupted

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM


class _Finished(Exception):
    """Leaves the forward pass once no site is pending."""


class LocalRunner:
    def __init__(self, model: HookedVLM) -> None:
        self.model = model
        self.tell: Callable[[str], Any] = lambda status: None  # shows how the current sample stands

    def run(
        self,
        plan: Plan,
        batches: Iterable[Batch],
        advance: Callable[[int], Any],
        export: bool = False,
        states: States | None = None,
    ) -> States:
        """States for all the batches. `advance` is told of samples as they are finished.

        If the run stops early, `states` holds just the samples that `advance` was told of, or else nothing.
        """
        states = {} if states is None else states
        if plan.needs_grad:
            require_gradients(self.model.hf_model)
        for batch in batches:
            with torch.set_grad_enabled(plan.needs_grad), frozen(self.model.hf_model, plan.needs_grad):
                if isinstance(plan, SweepPlan):
                    self._sweep(plan, batch, states)
                    advance(1)
                else:
                    self._batch(plan, batch, states, advance)
        return plan.export(states) if export else states

    def _batch(self, plan: Plan, batch: Batch, states: States, advance: Callable[[int], Any]) -> None:
        engine, generated = Pass(plan, batch.samples, self.model.head), None
        if plan.generate is None:
            self._forward(engine, batch, {})
        else:
            generated = self._generate(engine, batch)
        engine.conclude()
        with uninterrupted():
            try:
                engine.finish(states, generated)
            except BaseException:
                states.clear()  # some probes may have the batch, and others not
                raise
            advance(len(batch))

    def _sweep(self, plan: SweepPlan, batch: Batch, states: States) -> None:
        kept: dict[str, Any] = {}

        def run(stage: int, scratch: list[dict[str, Any]]) -> States:
            copies, found = len(scratch), States()
            same = replace(batch, inputs=repeated(batch.inputs, copies), prepared=batch.prepared * copies)
            engine = Pass(plan.stages[stage], same.samples, self.model.head, scratch)
            self._forward(engine, same, kept)
            engine.finish(found)
            return found

        plan.sweep(run, batch.samples[0], states, self.tell)

    def _forward(self, engine: Pass, batch: Batch, kept: dict[str, Any]) -> None:
        def visit(site: Site, x: Any, step: int) -> Tensor | None:
            edited = engine.visit(site, x, step)
            if engine.plan.early_stop and not engine.pending:
                raise _Finished
            return edited

        with (
            self.model.tapped(batch, engine.plan.sites, visit, engine.writes),
            replaying(self.model.hf_model, engine.plan, kept, len(batch)),
            suppress(_Finished),
        ):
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
