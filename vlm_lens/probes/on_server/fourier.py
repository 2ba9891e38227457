"""The amplitude curve of each grid of tokens."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.padding import on_host
from vlm_lens.engine.reducers import Measuring
from vlm_lens.errors import SiteError
from vlm_lens.stats.fourier import diagonal, last_entry, log_amplitudes

Owners = dict[tuple[int, ...], list[int]]  # by the grids' shape, the sample that each of them belongs to


class FourierReducer(Measuring):
    """Curves are kept apart by their grid's shorter side, since that sets their frequencies."""

    tokens = "image"

    def __init__(self, sites: list[str], reduce: str) -> None:
        self.sites = sites
        self.reduce = reduce

    def read_batch(self, x: Float[Tensor, "batch token ..."], batch: BatchContext) -> tuple[Any, Owners]:
        places, owners = batch.once("grids", lambda: _grids_by_shape(batch))
        x = x.flatten(2)
        return {shape: log_amplitudes(x[grids], *line) for shape, (grids, line) in places.items()}, owners

    def split(self, readings: dict[str, Any], batch: BatchContext) -> list[Any]:
        amplitudes = on_host([found for found, _ in readings.values()])
        by_site = {
            site: _curves(found, readings[site][1], len(batch))
            for site, found in zip(readings, amplitudes, strict=True)
        }
        return [{site: samples[item] for site, samples in by_site.items()} for item in range(len(batch))]

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        found = {name: value for site in readings.values() for name, value in site.items()}
        return {
            name: torch.stack([site.get(name, value * torch.nan) for site in readings.values()])
            for name, value in found.items()
        }


def _grids_by_shape(batch: BatchContext) -> tuple[dict[tuple[int, ...], Any], Owners]:
    """For each shape, its grids as indices into x, and where its spectrum is read."""
    alike: dict[tuple[int, ...], list[Tensor]] = {}
    owners: Owners = {}
    for item, ctx in enumerate(batch.contexts):
        if not ctx.grids:
            raise SiteError(f"The tokens at {ctx.site} have no place in the photo, so they have no spectrum.")
        for grid in ctx.grids:
            alike.setdefault(tuple(grid.shape), []).append(grid)
            owners.setdefault(tuple(grid.shape), []).append(item)
    places = {}
    for shape, grids in alike.items():
        items = torch.tensor(owners[shape], device=batch.device)[:, None, None]
        line = [part.to(batch.device) for part in diagonal(*shape)]
        places[shape] = ((items, torch.stack(grids).to(batch.device)), line)
    return places, owners


def _curves(amplitudes: dict[Any, Tensor], owners: Owners, samples: int) -> list[dict[str, Tensor]]:
    """Each sample's means over its grids, at one site."""
    found: list[dict[str, list[Tensor]]] = [{"score": []} for _ in range(samples)]
    for shape, values in amplitudes.items():
        for item, curve in zip(owners[shape], values - values[:, :1], strict=True):
            found[item].setdefault(f"curve_{min(shape)}", []).append(curve)
            found[item]["score"].append(last_entry(curve))
    return [{name: torch.stack(values).nanmean(0) for name, values in own.items()} for own in found]
