"""A pass's samples, and the way from a site's activation to their tokens and contexts."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import GENERATED, Tokens
from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.finite import FiniteCheck
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan
from vlm_lens.engine.rows import Rows


class Source:
    """What edits and readers draw on. All that is taken from it is watched for NaN and infinity.

    Attributes:
        whole: The samples, with their replies once these have ended.
        passes: How many each sample took, with one that only read the last token of its reply.
    """

    def __init__(
        self, plan: Plan, samples: list[Tokens], head: Head | None, scratch: list[dict[Any, Any]] | None
    ) -> None:
        self.samples = samples
        self.whole = samples
        self.head = head
        self.rows = Rows(samples, frozenset(site.name for site in plan.guests.values()))
        self.finite = FiniteCheck()
        self.ids = [sample.id for sample in samples]
        self.groups = [
            None if plan.groupby is None else str(sample.metadata[plan.groupby]) for sample in samples
        ]
        self.scratch: list[dict[Any, Any]] = scratch or [{} for _ in samples]
        self.passes = [1] * len(samples)
        self._longest = (plan.generate or {}).get("max_new_tokens")
        self._batch_scratch: dict[str, dict[Any, Any]] = {}
        self._watched: set[Hashable] = set()

    def end_replies(self, generated: list[Int[Tensor, " token"]]) -> None:
        """`generated` is each sample's new tokens, to its end-of-text token."""
        pairs = zip(self.samples, generated, strict=True)
        self.whole = [sample.followed_by(ids[: self._longest].cpu(), GENERATED) for sample, ids in pairs]
        self.passes = [len(ids) for ids in generated]
        self.scratch = [{"ended": True} for _ in self.samples]

    def steps(self, item: int) -> int:
        """The passes that this sample's reply took. Later ones only padded it."""
        return max(len(self.whole[item]) - len(self.samples[item]), 1)

    def context(
        self, item: int, site: Site | None, index: Tensor | None, step: int, device: torch.device
    ) -> Context:
        scratch = self.scratch[item]
        sample = self.whole[item]
        if step:
            if scratch.get("step") != step:
                scratch.update(step=step, so_far=sample.followed_by(torch.full((step,), -1), GENERATED))
            sample = scratch["so_far"]
        context = Context(sample, self.head, scratch, site, index, step)
        context.device = device
        return context

    def batch_context(
        self,
        probe: str,
        site: Site | None,
        indices: list[Tensor],
        step: int,
        device: torch.device,
        choice: Hashable,
    ) -> BatchContext:
        """`choice` is equal wherever `indices` are."""

        def context_of(item: int) -> Context:
            return self.context(item, site, indices[item], step, device)

        scratch = self._batch_scratch.setdefault(probe, {})
        counts = [len(index) for index in indices]
        batch = BatchContext(context_of, counts, self.groups, scratch, device, site, choice)
        batch.step = step
        return batch

    def take(self, site: Site, x: Any, item: int, index: Tensor, step: int) -> Float[Tensor, "token ..."]:
        taken = self.rows.take(site, x, item, index, step)
        self.finite.watch(taken[None], site.name, [self.ids[item]])
        return taken

    def take_batch(
        self,
        site: Site,
        x: Any,
        indices: list[Tensor],
        step: int,
        choice: Hashable,
        is_gradient: bool = False,
    ) -> Float[Tensor, "batch token ..."]:
        taken = self.rows.take_batch(site, x, indices, step, choice)
        if is_gradient or (site.name, choice) not in self._watched:  # probes often read the same tokens
            self._watched.add((site.name, choice))
            self.finite.watch(taken, site.name, self.ids)
        return taken
