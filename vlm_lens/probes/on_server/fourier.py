"""The amplitude curve of each grid of tokens."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring
from vlm_lens.errors import SiteError
from vlm_lens.stats.fourier import last_entry, log_amplitude_curve


class FourierReducer(Measuring):
    """Curves are kept apart by their grid's shorter side, since that sets their frequencies."""

    tokens = "image"

    def __init__(self, sites: list[str], reduce: str) -> None:
        self.sites = sites
        self.reduce = reduce

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> dict[str, Tensor]:
        if not (grids := ctx.grids):
            raise SiteError(f"The tokens at {ctx.site} have no place in the photo, so they have no spectrum.")
        curves: dict[str, list[Tensor]] = {"score": []}
        for grid in grids:
            curve = log_amplitude_curve(x.flatten(1)[grid.to(x.device)]).cpu()
            curves.setdefault(f"curve_{min(grid.shape)}", []).append(curve)
            curves["score"].append(last_entry(curve))
        return {name: torch.stack(values).nanmean(0) for name, values in curves.items()}

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        found = {name: value for site in readings.values() for name, value in site.items()}
        return {
            name: torch.stack([site.get(name, value * torch.nan) for site in readings.values()])
            for name, value in found.items()
        }
