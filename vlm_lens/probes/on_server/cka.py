"""Gram matrices of each site's tokens, and their CKA."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.padding import PaddedIndex, stack_on_one_device
from vlm_lens.engine.reducers import BatchMeasuring
from vlm_lens.stats.similarity import cka_matrix, gram


class CKAReducer(BatchMeasuring):
    """Keeps a Gram matrix a site until the batch ends."""

    def __init__(self, sites: list[str], pool: bool, settings: dict[str, Any]) -> None:
        self.sites = sites
        self.pool = pool
        self.tokens = settings["tokens"]
        self.reduce = settings["reduce"]
        self.unbiased = settings["unbiased"]
        self.exclude = settings["exclude_high_norm"]
        self.high_norm = settings["high_norm"]
        self.max_tokens = settings["max_tokens"]
        self.seed = settings["seed"]

    def read_batch(self, x: Float[Tensor, "batch token ..."], batch: BatchContext) -> tuple[Any, ...]:
        x = x.flatten(2)
        totals = batch.counts
        if self.pool:  # which leaves newline and CLS tokens without a value
            x = batch.pool(x)
            totals = batch.once("totals", lambda: [len(ctx.visual_patches) for ctx in batch.contexts])
        ragged = len(set(totals)) > 1
        if ragged or self._counted(totals[0]) < totals[0]:
            x = batch.once("subset", lambda: self._subset(totals, batch)).take(x, torch.nan)
        return gram(x, robust=self.exclude, gaps=self.pool or ragged), x.norm(dim=-1), totals

    def measure_batch(self, readings: dict[str, Any], batch: BatchContext) -> list[dict[str, Tensor]]:
        grams, norms, totals = zip(*readings.values(), strict=True)
        stacked = stack_on_one_device(grams)
        lengths = stack_on_one_device(norms)
        high = lengths > self.high_norm * lengths.nanmedian(-1, keepdim=True).values
        # Every layer must keep the same tokens, so one that is high anywhere goes everywhere.
        kept = ~lengths.isnan().any(0) & ~(high.any(0) & self.exclude)
        measured = []
        for item, total in enumerate(totals[0]):
            count = self._counted(total)
            measured.append(
                {
                    "cka": cka_matrix(stacked[:, item, :count, :count], self.unbiased, kept[item, :count]),
                    "high_norm_tokens": high[:, item].sum(-1),
                    "tokens": kept[item].sum(),
                    "subsampled": torch.tensor(float(total > count)),
                }
            )
        return measured

    def _counted(self, total: int) -> int:
        return min(total, self.max_tokens or total)

    def _subset(self, totals: list[int], batch: BatchContext) -> PaddedIndex:
        chosen = []
        for total, ctx in zip(totals, batch.contexts, strict=True):
            order = torch.randperm(total, generator=ctx.generator(self.seed, shared=True))
            chosen.append(order[: self.max_tokens] if self._counted(total) < total else torch.arange(total))
        return PaddedIndex(chosen, batch.device)
