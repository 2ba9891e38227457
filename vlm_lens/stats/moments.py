"""Mergeable means and standard errors."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

# Count, mean and summed squared deviation, stacked. They are small, so they live on the CPU in float64.


def moments_of(value: Float[Tensor, "..."]) -> Float[Tensor, "3 ..."]:
    """The moments of one observation. NaN is "not measured", and isn't counted."""
    value = value.detach().cpu().double()
    missing = value.isnan()
    return torch.stack([(~missing).double(), value.masked_fill(missing, 0), torch.zeros_like(value)])


def merge_moments(a: Float[Tensor, "3 ..."], b: Float[Tensor, "3 ..."]) -> Float[Tensor, "3 ..."]:
    """Chan's update. Where shapes differ, the smaller counts as not measured at its ends."""
    (n_a, mean_a, squares_a), (n_b, mean_b, squares_b) = pad_alike([a, b], 0)
    count = n_a + n_b
    gap = mean_b - mean_a
    share = n_b / count.clamp(min=1)
    return torch.stack([count, mean_a + gap * share, squares_a + squares_b + gap**2 * n_a * share])


def merge_fields(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    """Moments by name. Either may lack some of the other's."""
    return {**a, **b, **{name: merge_moments(a[name], b[name]) for name in a if name in b}}


def mean_and_error(moments: Float[Tensor, "3 ..."]) -> tuple[Tensor, Tensor, Tensor]:
    """Mean, its standard error (NaN from one observation) and count."""
    count, mean, squares = moments
    error = (squares / (count - 1) / count).sqrt()
    return mean.masked_fill(count < 1, torch.nan), error.masked_fill(count < 2, torch.nan), count.long()


def pad_alike(tensors: list[Tensor], value: float) -> list[Tensor]:
    """Each padded at the end of every axis to the largest shape among them."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        gaps = [
            n for full, size in zip(shape[::-1], tensor.shape[::-1], strict=True) for n in (0, full - size)
        ]
        padded.append(torch.nn.functional.pad(tensor, gaps, value=value) if any(gaps) else tensor)
    return padded
