from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.hooks.context import Context
from vlm_lens.hooks.reducers import Measuring


class GatesReducer(Measuring):
    """`gated` has a row for each gate: the sites of the stream before it, the update, and its ungated value."""

    def __init__(self, gated: list[tuple[str, str, str]], tokens: Any, reduce: str) -> None:
        self.gated, self.tokens, self.reduce = gated, tokens, reduce
        self.sites = [name for names in gated for name in names]

    def read(self, x: Float[Tensor, "token d"], ctx: Context) -> Float[Tensor, "token d"]:
        return x

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        gates, norms = [], []
        # No update at all is a shut gate only if some token that was read follows an image, as the last does.
        sees = ctx.sample.sizes and {"last", "all"} & set(self.tokens)
        for names in self.gated:
            stream, update, raw = (readings[name].cpu().double() for name in names)
            # Models mask the update of tokens that see no image, which says nothing of the gate.
            reached = update.any(-1)
            gates.append(
                ((update * raw)[reached].sum() / raw[reached].square().sum()).nan_to_num(
                    0 if sees else torch.nan
                )
            )
            norms.append((update.norm(dim=-1) / stream.norm(dim=-1)).nanmean())
        return {"gate": torch.stack(gates), "relative_norm": torch.stack(norms)}
