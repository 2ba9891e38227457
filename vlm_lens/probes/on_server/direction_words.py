"""The words whose scores a direction raises most."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.head import Head
from vlm_lens.engine.reducers import Measuring
from vlm_lens.lens.on_server.affine import Affine

CHUNK = 96  # directions whose scores over the whole vocabulary are held at once


class DirectionWords(Measuring):
    """As a reducer it needs only the model's weights, so any sample will do.

    Args:
        units: Directions at the units' site, or the numbers of channels among `width`.
        modules: Those that carry them to the residual stream.
        affine: The transport's map from there.
    """

    reduce = "none"

    def __init__(
        self, units: Tensor, width: int, sign: int, modules: list[str], affine: Affine, count: int
    ) -> None:
        self.units = units
        self.width = width
        self.sign = sign
        self.modules = modules
        self.affine = affine
        self.count = count

    def read(self, x: Tensor, ctx: Context) -> bool:
        return True

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        return {"token_id": self.top(ctx.head)}

    def top(self, head: Head) -> Int[Tensor, "unit word"]:
        """-1 for a direction that the transport sends nowhere."""
        found = []
        with torch.no_grad(), torch.autocast(head.device.type, enabled=False):
            for units in self.units.split(CHUNK):
                moved = self._moved(self.sign * self._directions(units.to(head.device)), head)
                # At a length that the final norm's epsilon doesn't swamp.
                logits = head.unembed(torch.nn.functional.normalize(moved) * head.d_model**0.5)
                logits = logits - head.unembed(torch.zeros_like(moved[:1]))
                best = logits.topk(min(self.count, logits.shape[1])).indices
                found.append(best.masked_fill(~moved.any(-1, keepdim=True), -1).cpu())
        return torch.cat(found)

    def _directions(self, units: Tensor) -> Float[Tensor, "unit d"]:
        return units if units.ndim == 2 else torch.nn.functional.one_hot(units, self.width).float()

    def _moved(self, x: Float[Tensor, "unit d"], head: Head) -> Float[Tensor, "unit d_model"]:
        """Through each map's linear part: a direction has no bias."""
        for module in self.modules:
            x = head.call(module, x) - head.call(module, torch.zeros_like(x[:1]))
        parts = {name: part for name, part in self.affine.parts.items() if name not in ("centre", "bias")}
        return Affine(**parts)(x.to(head.device))
