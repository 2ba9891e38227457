"""The default word map: how each head's attention on the photo differs from its own earlier attention."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.tokens import Patches

TINY = 1e-30
ROWS_AT_ONCE = 1024  # of the smoothing's patch by patch weights


def contrast(
    now: Float[Tensor, "*head patch"], usual: Float[Tensor, "*head patch"], over: tuple[int, ...]
) -> Float[Tensor, "*kept patch"]:
    """The log of `now / usual` less its mean over the patches, averaged `over` these axes of heads.

    A head counts by the generalised KL divergence between the two, which is large where the head turned to the
    photo or to another part of it. The ratio cancels the sinks, which draw attention whatever the word is.
    """
    seen = (now > TINY) & (usual > TINY)  # a masked patch says nothing
    ratio = torch.where(seen, now.log() - usual.log(), 0)
    weight = (now * ratio + (usual - now) * seen).sum(-1, keepdim=True).clamp(min=TINY)
    centred = (ratio - ratio.sum(-1, keepdim=True) / seen.sum(-1, keepdim=True).clamp(min=1)) * seen
    if not over:
        return centred
    return (weight / weight.sum(over, keepdim=True) * centred).sum(over, keepdim=True)


def smooth(values: Float[Tensor, "*map patch"], patches: Patches) -> Float[Tensor, "*map patch"]:
    """A Gaussian blur of one patch's width within each photo or frame, across tiles but apart from a thumbnail.

    The values must centre on zero. A patch at the border has fewer neighbours, so a plain mean would be noisier
    there and would often be the highest. It is scaled down until independent noise is equally large everywhere.
    """
    smoothed = values.clone()
    for members in patches.views():
        boxes = patches.boxes[members].to(values.device)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / (boxes[:, 2:] - boxes[:, :2]).median(0).values
        own = values[..., members.to(values.device)]
        parts = []
        gains = []
        for chunk in centres.split(ROWS_AT_ONCE):
            weights = (-(chunk[:, None] - centres).square().sum(-1) / 2).exp()
            weights = weights / weights.norm(dim=-1, keepdim=True)
            parts.append(own @ weights.T)
            gains.append(weights.sum(-1))
        smoothed[..., members.to(values.device)] = torch.cat(parts, -1) / torch.cat(gains).max()
    return smoothed
