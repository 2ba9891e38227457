"""Principal components that weigh two sets of tokens equally, and angles between subspaces."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor


def principal_axes(rows: Float[Tensor, "token d"], count: int) -> tuple[Float[Tensor, "d axis"], Tensor]:
    """Up to `count` leading axes of centred rows, and each one's share of the sum of squares.

    Axes beyond the rank are left out. Each axis has its largest entry positive, so signs repeat across runs.
    """
    wide = rows.shape[0] < rows.shape[1]
    values, vectors = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    total = values.sum()
    values = values.flip(0)[:count]
    vectors = vectors.flip(1)[:, :count]
    real = values > (total * 1e-10).clamp(min=0)  # float32 activations carry noise below this
    values = values[real]
    vectors = vectors[:, real]
    axes = rows.T @ vectors / values.sqrt() if wide else vectors
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign(), values / total


def balanced_pca(
    a: Float[Tensor, "a d"], b: Float[Tensor, "b d"], count: int = 3
) -> tuple[Float[Tensor, "a_then_b axis"], Float[Tensor, " axis"]]:
    """Coordinates of both sets on shared axes, each set having half the weight, and the variance explained."""
    centred = torch.cat([a, b]) - (a.mean(0) + b.mean(0)) / 2
    weights = torch.cat([a.new_full((len(a), 1), 1 / len(a)), b.new_full((len(b), 1), 1 / len(b))])
    axes, explained = principal_axes(centred * weights.sqrt(), count)
    return centred @ axes, explained


def principal_angles(
    a: Float[Tensor, "a d"], b: Float[Tensor, "b d"], count: int = 3
) -> Float[Tensor, " angle"]:
    """In degrees, smallest first, between the spans of each set's own leading axes."""
    first, second = (
        principal_axes(rows - rows.mean(0), count)[0] for rows in (a.cpu().double(), b.cpu().double())
    )
    cosines: Tensor = torch.linalg.svdvals(first.T @ second)
    return cosines.clamp(max=1).acos().rad2deg()
