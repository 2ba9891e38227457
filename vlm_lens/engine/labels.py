"""From a sample's masks to a label for each of its tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlm_lens.adapters.tokens import Tokens
from vlm_lens.errors import InputError


def mask_names(labels: Any) -> list[Any]:
    """The keys of a sample's `labels` that hold masks."""
    if not isinstance(labels, Mapping):
        return []
    return [name for name, value in labels.items() if getattr(value, "ndim", 0) >= 2]


def read_masks(sample: Tokens) -> dict[str, Bool[Tensor, "height width"]]:
    """Each is checked against the photo."""
    if getattr(sample.labels, "ndim", 0) >= 2:
        raise InputError(
            f"The labels of {sample.id} are one array. Give a mask for each name: {{'cat': mask}}."
        )
    masks = {}
    for name in mask_names(sample.labels):
        if len(sample.sizes) != 1:
            raise InputError(
                f"{sample.id} has masks and {len(sample.sizes)} photos. Give masks only to samples with one photo."
            )
        mask = torch.as_tensor(sample.labels[name]).cpu()
        width, height = sample.sizes[0]
        is_binary = mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all())
        if mask.shape != (height, width) or not is_binary:
            raise InputError(
                f"The label {name!r} of {sample.id} needs true or false for each pixel, of shape ({height}, {width}), "
                f"but has {mask.dtype} of shape {tuple(mask.shape)}."
            )
        masks[str(name)] = mask.bool()
    return masks


def label_boxes(
    masks: list[Bool[Tensor, "height width"]], boxes: Float[Tensor, "token 4"]
) -> tuple[Int[Tensor, " token"], Float[Tensor, " token"]]:
    """For each box, the mask that has most of its pixels, and that mask's share of them.

    They are -1 and NaN for a box that has no pixels, or more of them outside every mask than in any one.
    """
    labels = torch.full((len(boxes),), -1)
    cover = torch.full((len(boxes),), torch.nan)
    placed = ~boxes.isnan().any(-1)
    if not masks or not placed.any():
        return labels, cover
    height, width = masks[0].shape
    # Boxes lie on grids, so they have few distinct spans.
    across, column = _spans(boxes[placed][:, 0::2], width)
    down, row = _spans(boxes[placed][:, 1::2], height)
    unlabelled = ~torch.stack(masks).any(0)
    pixels = torch.stack([(down @ mask.float() @ across.T)[row, column] for mask in (*masks, unlabelled)])
    most, best = pixels.max(0)
    found = (best < len(masks)) & (most > 0)
    share = (most / (down.sum(1)[row] * across.sum(1)[column])).clamp(max=1)
    labels[placed] = torch.where(found, best, -1)
    cover[placed] = torch.where(found, share, torch.nan)
    return labels, cover


def _spans(
    edges: Float[Tensor, "token 2"], size: int
) -> tuple[Float[Tensor, "span pixel"], Int[Tensor, " token"]]:
    """How much of each pixel lies in each distinct span, and which span each token has."""
    distinct, which = torch.unique(edges.float(), dim=0, return_inverse=True)
    pixels = torch.arange(size)
    inside = torch.minimum(distinct[:, 1:], pixels + 1) - torch.maximum(distinct[:, :1], pixels)
    return inside.clamp(min=0), which
