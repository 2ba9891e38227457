"""Each gate's value, and the size of its update."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.padding import stack_on_one_device
from vlm_lens.engine.reducers import BatchMeasuring

WITHIN = (1, 2)  # a sample's tokens and channels


class GatesReducer(BatchMeasuring):
    """`gated` has a row for each gate: the sites of the stream before it, the update, and its ungated value."""

    def __init__(self, gated: list[tuple[str, str, str]], tokens: Any, reduce: str) -> None:
        self.gated = gated
        self.tokens = tokens
        self.reduce = reduce
        self.sites = [name for names in gated for name in names]

    def read_batch(self, x: Float[Tensor, "batch token d"], batch: BatchContext) -> Tensor:
        return x

    def measure_batch(self, readings: dict[str, Any], batch: BatchContext) -> list[dict[str, Tensor]]:
        # No update at all is a shut gate only if some token that was read follows an image, as the last does.
        follows = {"last", "all"} & set(self.tokens)
        shut = torch.tensor([0.0 if ctx.sample.sizes and follows else torch.nan for ctx in batch.contexts])
        dtype = batch.contexts[0].head.dtype
        gates = []
        norms = []
        for names in self.gated:
            device = readings[names[0]].device
            stream, update, raw = (readings[name].to(device) for name in names)
            opened = (update != 0).flatten(1).any(1)
            gates.append(torch.where(opened, _factor(stream, update, raw, dtype), shut.to(device)))
            norms.append((update.norm(dim=-1) / stream.norm(dim=-1)).nanmean(1))  # padding gives 0 / 0
        gate = stack_on_one_device(gates)
        norm = stack_on_one_device(norms)
        return [{"gate": gate[:, item], "relative_norm": norm[:, item]} for item in range(len(batch))]


def _factor(
    stream: Float[Tensor, "batch token d"],
    update: Float[Tensor, "batch token d"],
    raw: Float[Tensor, "batch token d"],
    dtype: torch.dtype,
) -> Float[Tensor, " batch"]:
    """The least-squares factor from `raw` to `update`, over the entries of the stream that can show it."""
    # Models mask the update of tokens that see no image, which says nothing of the gate.
    reached = (update != 0).any(-1, keepdim=True)
    entries = reached.sum(WITHIN, keepdim=True) * update.shape[-1]
    size = (update.square().sum(WITHIN, keepdim=True) / entries).sqrt()
    # Added to a large entry, a small update is rounded away, which in half precision would shrink the gate.
    shown = raw * (reached & (stream.abs() * torch.finfo(dtype).eps <= size))
    return (update * shown).sum(WITHIN) / shown.square().sum(WITHIN)
