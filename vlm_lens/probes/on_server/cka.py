"""Gram matrices of each site's tokens, and their CKA."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring
from vlm_lens.stats.similarity import cka_matrix, gram


class CKAReducer(Measuring):
    """Keeps a Gram matrix a site until the sample ends."""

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

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> tuple[Tensor, Tensor, int]:
        x = x.flatten(1)
        x = ctx.pool(x)[0] if self.pool else x
        total = len(x)
        if self.max_tokens and total > self.max_tokens:
            order = torch.randperm(total, generator=ctx.generator(self.seed, shared=True))
            x = x[order[: self.max_tokens].to(x.device)]
        empty = x[:, 0].isnan()  # pooling leaves newline and CLS tokens without a value
        norms = x.norm(dim=-1)
        x = torch.where(empty[:, None], x[~empty][:1], x) if self.pool else x
        return gram(x, robust=self.exclude), norms, total

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        grams, norms, totals = zip(*readings.values(), strict=True)
        device = grams[0].device
        lengths = torch.stack([norm.to(device) for norm in norms])
        high = lengths > self.high_norm * lengths.nanmedian(-1, keepdim=True).values
        # Every layer must keep the same tokens, so one that is high anywhere goes everywhere.
        kept = ~lengths.isnan().any(0) & ~(high.any(0) & self.exclude)
        stacked = torch.stack([matrix.to(device) for matrix in grams])
        return {
            "cka": cka_matrix(stacked if kept.all() else stacked[:, kept][:, :, kept], self.unbiased),
            "high_norm_tokens": high.sum(-1),
            "tokens": kept.sum(),
            "subsampled": torch.tensor(float(totals[0] > len(kept))),
        }
