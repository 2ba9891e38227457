"""The ceiling: a linear probe that sees the labels. Ridge regression from mergeable sums."""

from __future__ import annotations

import torch
from jaxtyping import Float, Real
from torch import Tensor

from vlm_lens.stats.search.labels import float64_device, nonzero_entries

# Times each feature's own variance, so that a few huge channels don't set the penalty of all.
PENALTY = 0.1
BLOCK = 2048


def probe_sums(
    x: Float[Tensor, "patch d"],
    labelled: Real[Tensor, "patch concept"],
    area: Real[Tensor, " patch"],
    device: torch.device,
) -> dict[str, Tensor]:
    """Pixel-weighted sums of [x, 1] against itself and the labels. `add_counts` merges two sets."""
    device, width = float64_device(device), x.shape[1] + 1
    patch, concept, pixels = nonzero_entries(labelled, device)
    gram, cross = pixels.new_zeros(width, width), pixels.new_zeros(labelled.shape[1], width)
    for start in range(0, len(x), BLOCK):
        block = torch.nn.functional.pad(x[start : start + BLOCK].to(device).double(), (0, 1), value=1)
        gram += block.T @ (block * area[start : start + BLOCK, None].to(block))
        here = (patch >= start) & (patch < start + BLOCK)
        cross.index_add_(0, concept[here], block[patch[here] - start] * pixels[here, None])
    return {"gram": gram, "cross": cross}


def probe_rows(sums: dict[str, Tensor]) -> Float[Tensor, "concept d"]:
    """Each concept's weights. The intercept is left to the threshold."""
    gram, cross = sums["gram"], sums["cross"]
    mean = gram[-1, :-1] / gram[-1, -1]
    scatter = gram[:-1, :-1] - torch.outer(gram[-1, :-1], mean)
    spread = scatter.diagonal().clamp(min=1e-12 * float(gram.diagonal().max()))  # constant features
    rows: Tensor = torch.linalg.solve(
        scatter + PENALTY * spread.diag(), (cross[:, :-1] - cross[:, -1:] * mean).T
    )
    return rows.T
