"""The bootstrap over held-out photos. Every arm is scored on the same draws, so differences are paired.

Detectors stay frozen: an interval says how far the score could move on other held-out photos, and
nothing of how other fitting photos would change the detector.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

TAILS = (0.025, 0.975)


def resample(photos: int, draws: int, seed: int) -> Float[Tensor, "draw photo"]:
    """How often each draw holds each photo. Draw 0 is the photos themselves, and `draws` more follow."""
    counts = np.random.default_rng(seed).multinomial(photos, np.full(photos, 1 / photos), size=draws)
    return torch.from_numpy(np.concatenate([np.ones((1, photos)), counts]))


def resample_copies(hashes: Sequence[Hashable], draws: int, seed: int) -> Float[Tensor, "draw photo"]:
    """The same for photos with these pixel hashes. Copies of one photo are drawn together, as one."""
    numbers: dict[Hashable, int] = {}
    drawn_as = [numbers.setdefault(one, len(numbers)) for one in hashes]
    return resample(len(numbers), draws, seed)[:, drawn_as]


def drawn_iou(
    weights: Float[Tensor, "draw photo"],
    intersection: Float[Tensor, "photo concept"],
    fired: Float[Tensor, "photo concept"],
    labelled: Float[Tensor, "photo concept"],
) -> Float[Tensor, "draw concept"]:
    """Total intersection over total union. NaN where a draw lacks the concept."""
    iou = (weights @ intersection) / (weights @ (fired + labelled - intersection))
    return iou.masked_fill(weights @ labelled == 0, torch.nan)


def mean_over(
    iou: Float[Tensor, "*draw concept"], concepts: Bool[Tensor, " concept"]
) -> Float[Tensor, "*draw"]:
    return iou[..., concepts].nanmean(-1)


def interval(drawn: Float[Tensor, "draw ..."]) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and the ends of its 95% percentile interval."""
    low, high = drawn[1:].nanquantile(drawn.new_tensor(TAILS), dim=0)
    return drawn[0], low, high


def mean_interval(drawn: Float[Tensor, " draw"]) -> tuple[float, float, float]:
    """For means over concepts: the percentile interval, moved so that the draws centre on the value.

    A draw holds fewer distinct photos of a rare concept, which lowers its IoU a little. Over many concepts
    that bias adds up while the spread shrinks, and the plain interval can miss the value itself.
    """
    value, low, high = interval(drawn)
    bias = drawn[1:].nanmean() - value
    return float(value), float(low - bias), float(high - bias)
