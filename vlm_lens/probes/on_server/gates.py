"""Each gate's value, and the size of its update."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring


class GatesReducer(Measuring):
    """`gated` has a row for each gate: the sites of the stream before it, the update, and its ungated value."""

    def __init__(self, gated: list[tuple[str, str, str]], tokens: Any, reduce: str) -> None:
        self.gated = gated
        self.tokens = tokens
        self.reduce = reduce
        self.sites = [name for names in gated for name in names]

    def read(self, x: Float[Tensor, "token d"], ctx: Context) -> Float[Tensor, "token d"]:
        return x

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        gates = []
        norms = []
        # No update at all is a shut gate only if some token that was read follows an image, as the last does.
        sees = ctx.sample.sizes and {"last", "all"} & set(self.tokens)
        for names in self.gated:
            stream, update, raw = (readings[name].cpu().double() for name in names)
            shut = torch.tensor(0.0 if sees else torch.nan, dtype=update.dtype)
            gates.append(_factor(stream, update, raw, ctx.head.dtype) if update.any() else shut)
            norms.append((update.norm(dim=-1) / stream.norm(dim=-1)).nanmean())
        return {"gate": torch.stack(gates), "relative_norm": torch.stack(norms)}


def _factor(
    stream: Float[Tensor, "token d"],
    update: Float[Tensor, "token d"],
    raw: Float[Tensor, "token d"],
    dtype: torch.dtype,
) -> Float[Tensor, ""]:
    """The least-squares factor from `raw` to `update`, over the entries of the stream that can show it."""
    # Models mask the update of tokens that see no image, which says nothing of the gate.
    reached = update.any(-1, keepdim=True)
    size = update[reached[:, 0]].square().mean().sqrt()
    # Added to a large entry, a small update is rounded away, which in half precision would shrink the gate.
    shown = reached & (stream.abs() * torch.finfo(dtype).eps <= size)
    return (update * raw)[shown].sum() / raw[shown].square().sum()
