"""How much of a token grid's amplitude lies at high spatial frequencies. Travels to NDIF."""

from __future__ import annotations

import math

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.errors import InputError


def log_amplitude_curve(grid: Float[Tensor, "row column d"]) -> Float[Tensor, " frequency"]:
    """The channel mean of log(|FFT| + 1e-6) along the spectrum's diagonal, less its value at zero frequency.

    Entry k is at k/n cycles a token, where n is the shorter side. On the longer side the nearest frequency
    is read, so the line is that of equal normalised frequency.
    """
    grid = torch.as_tensor(grid)
    if grid.ndim != 3 or not grid.numel():
        raise InputError(f"A grid of tokens is [row, column, d], but got {tuple(grid.shape)}.")
    n = min(grid.shape[:2])
    k = torch.arange(math.ceil(n / 2), device=grid.device)
    rows, columns = ((2 * k * side + n) // (2 * n) for side in grid.shape[:2])
    spectrum = torch.fft.fft2(grid.to(torch.promote_types(grid.dtype, torch.float32)), dim=(0, 1))
    curve: Tensor = (spectrum[rows, columns].abs() + 1e-6).log().mean(-1)
    return curve - curve[0]


def relative_log_amplitude(grid: Float[Tensor, "row column d"]) -> Float[Tensor, ""]:
    """The curve's last entry: the highest frequency against the lowest."""
    return log_amplitude_curve(grid)[-1]
