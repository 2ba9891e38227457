"""Pixel counts of frozen detectors, for each photo and concept.

Counts of different photos merge by concatenation, and counts of one photo's parts by `add_counts`.
"""

from __future__ import annotations

import math

import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from vlm_lens.errors import InputError, NonFiniteError
from vlm_lens.stats.search.labels import float64_device, nonzero_entries

BLOCK = 2048


def detector_fires(
    features: Float[Tensor, "patch d"], rows: Float[Tensor, "concept d"], threshold: Float[Tensor, " concept"]
) -> Bool[Tensor, "patch concept"]:
    """Where each detector fires, in float64 as in the search. `rows` is `unembedding[token]`."""
    device = float64_device(features.device)
    rows = rows.detach().to(device).double()
    threshold = threshold.to(device)
    fires = torch.empty(len(features), len(rows), dtype=torch.bool, device=device)
    for start in range(0, len(features), BLOCK):
        block = features[start : start + BLOCK].detach().to(device).double()
        if not bool(block.isfinite().all()):
            raise NonFiniteError("`features` holds NaN or infinity. Run the model in bfloat16 or float32.")
        fires[start : start + BLOCK] = block @ rows.T >= threshold
    return fires


def fired_counts(
    fires: Bool[Tensor, "patch concept"],
    labelled: Real[Tensor, "patch concept"],
    area: Real[Tensor, " patch"],
    *,
    photo: Int[Tensor, " patch"] | None = None,
    photos: int | None = None,
    missed: Real[Tensor, "*photo concept"] | None = None,
) -> dict[str, Float[Tensor, "photo concept"]]:
    """The pixels that are `fired`, `labelled` (missed ones included) and both (`intersection`).

    `photo` gives each patch's photo, out of `photos`. Without it all patches belong to one.
    """
    if fires.shape != labelled.shape or area.shape != fires.shape[:1]:
        raise InputError(
            "Expected detectors' firing and labelled as [patch, concept], and area [patch]; got "
            f"{[*fires.shape]}, {[*labelled.shape]} and {[*area.shape]}."
        )
    device = float64_device(fires.device)
    fires = fires.to(device)
    area = area.to(device).double()
    photo = torch.zeros_like(area, dtype=torch.long) if photo is None else photo.to(device).long()
    if photos is None:
        photos = int(photo.max()) + 1 if len(photo) else 1
    fired, total, both = (area.new_zeros(photos, fires.shape[1]) for _ in range(3))
    for start in range(0, len(area), BLOCK):
        block = slice(start, start + BLOCK)
        fired.index_add_(0, photo[block], fires[block] * area[block, None])
    patch, concept, pixels = nonzero_entries(labelled, device)
    total.index_put_((photo[patch], concept), pixels, accumulate=True)
    both.index_put_((photo[patch], concept), pixels * fires[patch, concept], accumulate=True)
    if missed is not None:
        total += missed.to(device).reshape(total.shape)
    return {"intersection": both, "fired": fired, "labelled": total}


def detector_counts(
    features: Float[Tensor, "patch d"],
    rows: Float[Tensor, "concept d"],
    threshold: Float[Tensor, " concept"],
    labelled: Real[Tensor, "patch concept"],
    area: Real[Tensor, " patch"],
    *,
    photo: Int[Tensor, " patch"] | None = None,
    photos: int | None = None,
    missed: Real[Tensor, "*photo concept"] | None = None,
) -> dict[str, Float[Tensor, "photo concept"]]:
    """`fired_counts` of frozen detectors. A NaN threshold means no detector, and gives NaN, never 0."""
    fires = detector_fires(features, rows, threshold)
    counts = fired_counts(fires, labelled, area, photo=photo, photos=photos, missed=missed)
    for name in ("intersection", "fired"):
        counts[name].masked_fill_(threshold.isnan().to(fires.device), math.nan)
    return counts


def add_counts(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    """Merge two sets of counts or histograms."""
    return {name: a[name] + b[name].to(a[name].device) for name in a}


def count_scores(counts: dict[str, Float[Tensor, "*batch photo concept"]]) -> dict[str, Tensor]:
    """`iou`, `precision` and `recall` of the totals over photos. NaN where a concept is on no photo."""
    both, fired, labelled = (counts[name].sum(-2) for name in ("intersection", "fired", "labelled"))
    both = both.masked_fill(labelled == 0, math.nan)
    return {"iou": both / (fired + labelled - both), "precision": both / fired, "recall": both / labelled}
