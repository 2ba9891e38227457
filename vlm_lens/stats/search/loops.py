"""The search's three inner loops in torch, for any device."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from vlm_lens.stats.search.labels import Labels

BINS = 256


class TorchLoops:
    """`fused.FusedLoops` replaces each of these on a local CPU."""

    def quantise(
        self, scores: Float[Tensor, "item block"], offset: Float[Tensor, "item 1"], codes: Tensor, start: int
    ) -> None:
        """Write each score's bin into `codes`, from patch `start` on. `scores` may be overwritten."""
        codes[:, start : start + scores.shape[1]] = scores.add_(offset).clamp_(0, BINS - 1)

    def bounds(self, codes: UInt8[Tensor, "item patch"], labels: Labels, room: int) -> Tensor:
        """The bounds of `bounds.py` as [item, concept], using about `room` bytes."""
        step = max(1, room // bounds_bytes(labels))
        if codes.device.type == "cpu":
            step = min(step, 8)  # stays in the cache
        return torch.cat([_bounds(part, labels) for part in codes.split(step)])

    def descending(self, scores: Float[Tensor, " patch"]) -> Int[Tensor, " patch"]:
        return scores.argsort(descending=True)


def bounds_bytes(labels: Labels) -> int:
    """What `TorchLoops.bounds` needs for each item."""
    return 8 * len(labels.area) + 8 * len(labels.patch) + 24 * BINS * (len(labels.total) + 1)


def _bounds(codes: UInt8[Tensor, "item patch"], labels: Labels) -> Float[Tensor, "item concept"]:
    items = len(codes)
    concepts = len(labels.total)
    depth = codes.long().neg_().add_(BINS - 1)  # 0 is the highest bin
    fired = labels.area.new_zeros(items, BINS).scatter_add_(1, depth, labels.area.expand(items, -1))
    cell = depth.gather(1, labels.patch.expand(items, -1)).add_(labels.concept, alpha=BINS)
    hit = labels.area.new_zeros(items, concepts * BINS).scatter_add_(1, cell, labels.pixels.expand(items, -1))
    hit = hit.view(items, concepts, BINS).cumsum_(2)
    total = labels.total.clamp(min=1e-300)
    union = (fired.cumsum_(1)[:, None, :-2] - hit[..., :-2]).add_(total[:, None])
    return torch.maximum(hit[..., 1] / total, hit[..., 2:].div_(union).amax(2))
