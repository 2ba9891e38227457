"""The search's first stage: an upper bound on the IoU of every item and concept, without sorting.

Each item's scores go into 256 bins. Rounding may put a score in the bin next to its own, so a true
threshold leaves two adjoining bins in doubt. At best it takes all of their labelled pixels and none of
their false ones:

    bound = max over b of  labelled(bins >= b) / (concept's pixels + false(bins >= b + 2))

Bin edges decide only how tight the bound is, never whether it holds.
"""

from __future__ import annotations

import math

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from vlm_lens.stats.search.loops import BINS, TorchLoops

SAMPLE = 96
# In standard deviations from an item's mean score. Detectors live in the upper tail.
LOWEST = -3.5
HIGHEST = 8.5


class Binner:
    """Scores items in float32, a block of patches at a time, and writes their bins to `codes`."""

    def __init__(
        self, features: Float[Tensor, "patch d"], longest: float, block: int, device: torch.device
    ) -> None:
        self.features = features
        self.block = block
        self.device = device
        # Golden-ratio steps: a fixed stride could land on one grid position of every photo.
        picks = [int(step * 0.6180339887 % 1 * len(features)) for step in range(SAMPLE)]
        # Scores are measured in units of the longest feature times the item's length.
        self.unit = longest or 1.0
        self.sample = (features[picks].to(device).double() / self.unit).float()
        self.rounding = _rounding(self.sample)

    def __call__(
        self,
        rows: Float[Tensor, "item d"],
        lengths: Float[Tensor, " item"],
        codes: UInt8[Tensor, "item patch"],
        loops: TorchLoops,
    ) -> None:
        lengths = lengths.masked_fill(lengths == 0, 1)[:, None]
        ordinary = all(
            1e-12 < size < 1e12 for size in (self.unit, float(lengths.min()), float(lengths.max()))
        )
        dtype = torch.float32 if ordinary else torch.float64
        rows = rows.to(self.device).to(dtype)
        sampled = rows @ self.sample.to(dtype).T / lengths
        spread, mean = torch.std_mean(sampled, dim=1, correction=0, keepdim=True)
        width = (spread * ((HIGHEST - LOWEST) / BINS)).clamp(min=2 * self.rounding)
        offset = (-(mean + LOWEST * spread) / width).float()
        # Scaled rows give scores in units of bins.
        rows = rows / (width * lengths * self.unit).to(dtype)

        buffer = rows.new_empty(len(rows) * min(self.block, len(self.features)))
        for start in range(0, len(self.features), self.block):
            block = self.features[start : start + self.block].to(self.device).to(dtype)
            scores = buffer[: len(rows) * len(block)].view(len(rows), len(block))
            loops.quantise(torch.mm(rows, block.T, out=scores), offset, codes, start)


def _rounding(sample: Float[Tensor, "patch d"]) -> float:
    """A generous limit on the error of a float32 product of two unit vectors.

    It is measured as well as modelled, because TF32 and the like are far coarser than float32.
    """
    few = torch.nn.functional.normalize(sample[:64], dim=1)
    seen = float(((few @ few.T).double() - few.double() @ few.double().T).abs().max())
    return max(16 * seen, (4 + 2 * math.sqrt(sample.shape[1])) * torch.finfo(torch.float32).eps)
