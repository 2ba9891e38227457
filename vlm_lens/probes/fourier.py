"""Fourier: how much fine spatial detail the visual tokens carry at each site."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import xarray as xr

from vlm_lens.adapters.sites import Selector
from vlm_lens.errors import SiteError
from vlm_lens.model.probing import Probe, check_reduce
from vlm_lens.probes.on_server.fourier import FourierReducer
from vlm_lens.results.build import field_names, measured
from vlm_lens.results.result import Result
from vlm_lens.stats.fourier import NARROWEST, as_cutoff

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM
    from vlm_lens.model.run import Run


class Fourier(Probe):
    """The log amplitude of the highest frequency less that of the lowest: higher means finer detail.

    Each tile, thumbnail and frame is a grid of its own. `result["curve"]` has the whole diagonal by site,
    `side` (the grid's shorter one) and `frequency`, in units of pi radians a token along each side. The
    coordinate `cutoff` gives the same frequencies as `vl.edits.low_pass` and `high_pass` take them.
    """

    def __init__(self, sites: Selector = "blocks.*.hook_visual", *, reduce: str = "mean") -> None:
        self.sites = sites
        self.reduce = check_reduce(reduce)

    def reducer(self, model: HookedVLM) -> FourierReducer:
        sites = model.sites.select(self.sites)
        if any(site.is_pattern for site in sites):
            raise SiteError("Fourier reads activations, not attention patterns. Narrow `sites`.")
        return FourierReducer([site.name for site in sites], self.reduce)

    def present(self, state: Any, run: Run) -> Result:
        sides = sorted(int(name.removeprefix("curve_")) for name in field_names(state) if name != "score")
        fill: Any = {"curve_count": 0}
        curves = xr.concat(
            [_curve(state, side, run.sites) for side in sides], "side", join="outer", fill_value=fill
        )
        data = measured(state, {"score": ("site",)}, {"site": run.sites}).merge(curves, join="exact")
        data = data.assign_coords(cutoff=as_cutoff(data["frequency"]))
        return Result("fourier", data, "score", _notes(sides))


def _notes(sides: list[int]) -> list[str]:
    notes = []
    if sides[0] < NARROWEST:
        notes.append(f"A grid under {NARROWEST} tokens wide has only frequency zero, so it gets no score.")
    if len(scored := [side for side in sides if side >= NARROWEST]) > 1:
        notes.append(
            f"Grids of sides {scored} end at different frequencies, and a larger grid tends to score lower. Where "
            "sites or groups differ in their sides, compare result['curve'] at one side."
        )
    return notes


def _curve(state: Any, side: int, sites: list[str]) -> xr.Dataset:
    name = f"curve_{side}"
    frequencies = [2 * k / side for k in range(math.ceil(side / 2))]
    data = measured(state, {name: ("site", "frequency")}, {"site": sites, "frequency": frequencies})
    return data.rename({old: str(old).replace(name, "curve") for old in data}).expand_dims(side=[side])
