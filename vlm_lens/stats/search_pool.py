"""A search in three streaming passes, for when activations can't be kept.

1. `pool_moments` of each batch, joined by `merge_moments`. Then `choose_pool`.
2. `pool_histograms` of each batch, joined by `search_counts.add_counts`. Then `pool_detectors`.
3. `search_counts.detector_counts` on the held-out photos.

It tries only each concept's pool of items, and only thresholds on bin edges. The IoU that it reports
is truly reached, but `search` may find a higher one. Every state is a dict of tensors.
"""

from __future__ import annotations

import math

import torch
from jaxtyping import Float, Real
from torch import Tensor

from vlm_lens.errors import InputError, NonFiniteError
from vlm_lens.stats.search.bounds import HIGHEST, LOWEST
from vlm_lens.stats.search.exact import Detectors
from vlm_lens.stats.search.labels import Labels, float64_device

BLOCK = 1024


def pool_moments(
    features: Float[Tensor, "patch d"], labelled: Real[Tensor, "patch concept"], area: Real[Tensor, " patch"]
) -> dict[str, Tensor]:
    """The mean and scatter of all patches and the sum of each concept's, weighted by pixels."""
    device = float64_device(features.device)
    labels = Labels(labelled, area, None, device)
    x = _finite(features.detach().to(device).double())
    pixels = labels.area.sum()
    mean = labels.area @ x / pixels.clamp(min=1e-300)
    weighted = (x - mean) * labels.area.sqrt()[:, None]
    sums = x.new_zeros(len(labels.total), x.shape[1])
    return {
        "pixels": pixels,
        "mean": mean,
        "scatter": weighted.T @ weighted,
        "concept_pixels": labels.total,
        "concept_sum": sums.index_add_(0, labels.concept, x[labels.patch] * labels.pixels[:, None]),
    }


def merge_moments(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    """The moments that one pass over both would give."""
    b = {name: value.to(a[name].device) for name, value in b.items()}
    merged = {name: a[name] + b[name] for name in a}
    share = b["pixels"] / merged["pixels"].clamp(min=1e-300)
    shift = b["mean"] - a["mean"]
    merged["mean"] = a["mean"] + share * shift
    merged["scatter"].addr_(shift * (share * a["pixels"]), shift)
    return merged


def choose_pool(
    moments: dict[str, Tensor], unembedding: Float[Tensor, "vocab d"], *, size: int = 64, bins: int = 256
) -> dict[str, Tensor]:
    """For each concept, the `size` items whose standardised mean score on it is highest.

    `token` [concept, size] ascends, and is -1 for an absent concept. `rows` holds each chosen item once
    and `slot` [concept, size] points into it. `edges` [row, bins] start at minus infinity.
    """
    if size < 1 or bins < 2:
        raise InputError(f"A pool needs size >= 1 and bins >= 2, not {size} and {bins}.")
    mean = moments["mean"]
    present = moments["concept_pixels"] > 0
    covariance = moments["scatter"] / moments["pixels"].clamp(min=1e-300)
    contrast = moments["concept_sum"] / moments["concept_pixels"].clamp(min=1e-300)[:, None] - mean

    def spread(rows: Tensor) -> Tensor:
        return ((rows @ covariance) * rows).sum(1).clamp(min=0).sqrt()

    best = mean.new_empty(len(contrast), 0)
    token = best.long()
    for start in range(0, len(unembedding), BLOCK):
        rows = _finite(unembedding[start : start + BLOCK].detach().to(mean.device).double())
        standardised = (contrast @ rows.T / spread(rows)).nan_to_num(nan=0, posinf=0, neginf=0)
        ids = torch.arange(start, start + len(rows), device=mean.device).expand(len(contrast), -1)
        best, order = torch.cat([best, standardised], 1).sort(dim=1, descending=True, stable=True)
        best = best[:, :size]
        token = torch.cat([token, ids], 1).gather(1, order[:, :size])

    token = token.sort(1).values.masked_fill(~present[:, None], -1)
    chosen, slot = token.clamp(min=0).unique(return_inverse=True)
    kept = unembedding[chosen.to(unembedding.device)].detach().to(mean.device)
    rows = kept.double()
    steps = torch.linspace(LOWEST, HIGHEST, bins, dtype=mean.dtype, device=mean.device)
    # A floor on the spread keeps the edges clear of an item's scores when these are all equal.
    scale = torch.maximum(spread(rows), 1e-4 * rows.norm(dim=1) * mean.norm())
    edges = (rows @ mean)[:, None] + scale[:, None] * steps
    edges[:, 0] = -math.inf
    return {"token": token, "slot": slot, "rows": kept, "edges": edges}


def pool_histograms(
    features: Float[Tensor, "patch d"],
    pool: dict[str, Tensor],
    labelled: Real[Tensor, "patch concept"],
    area: Real[Tensor, " patch"],
    *,
    missed: Real[Tensor, " concept"] | None = None,
) -> dict[str, Tensor]:
    """Pixels by bin: `fired` [row, bin] and `intersection` [concept, size, bin]; and `labelled` [concept]."""
    device = float64_device(features.device)
    labels = Labels(labelled, area, missed, device)
    edges = pool["edges"].to(device)
    slot = pool["slot"].to(device)
    scores = pool["rows"].to(device).double() @ _finite(features.detach().to(device).double()).T
    codes = torch.searchsorted(edges, scores, right=True) - 1
    fired = torch.zeros_like(edges).scatter_add_(1, codes, labels.area.expand(len(edges), -1))
    hit = edges.new_zeros(*slot.shape, edges.shape[1])
    place = torch.arange(slot.shape[1], device=device)
    cell = (labels.concept[:, None], place, codes[slot[labels.concept], labels.patch[:, None]])
    hit.index_put_(cell, labels.pixels[:, None].expand(-1, len(place)), accumulate=True)
    return {"fired": fired, "intersection": hit, "labelled": labels.total}


def pool_detectors(pool: dict[str, Tensor], histograms: dict[str, Tensor], *, top: int = 1) -> Detectors:
    """Each concept's best items and bin edges: the lowest token among equals, then the highest edge."""
    device = histograms["fired"].device
    token, slot, edges = (pool[name].to(device) for name in ("token", "slot", "edges"))
    if not 1 <= top <= token.shape[1]:
        raise InputError(f"`top` must be from 1 to the pool's size, {token.shape[1]}, not {top}.")
    hit = histograms["intersection"].flip(2).cumsum(2)
    fired = histograms["fired"].flip(1).cumsum(1)[slot]
    iou, depth = (hit / (fired - hit + histograms["labelled"][:, None, None])).max(2)
    threshold = edges.flip(1)[slot, depth]
    order = iou.argsort(dim=1, descending=True, stable=True)[:, :top]
    absent = (token[:, :1] < 0) | (hit[:, :1, -1] == 0)
    return Detectors(
        token.gather(1, order).masked_fill(absent, -1),
        threshold.gather(1, order).masked_fill(absent, math.nan),
        iou.gather(1, order).masked_fill(absent, math.nan),
    )


def _finite(vectors: Tensor) -> Tensor:
    if not bool(vectors.isfinite().all()):
        raise NonFiniteError("A vector holds NaN or infinity. Run the model in bfloat16 or float32.")
    return vectors
