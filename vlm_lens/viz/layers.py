"""The layer that a site's name gives: as a coordinate of results, and as the order of a shared axis."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from vlm_lens.errors import InputError

LAYERS = {"site": "layer", "other_site": "other_layer"}
PARTS = ("vision_encoder", "vision_projector")  # the language model comes after these


def layer_of(site: Any) -> int:
    """The number of a site's block, in the tower or in the language model. Outside the blocks it is -1."""
    found = re.search(r"\.(\d+)\.", str(site))
    return int(found[1]) if found else -1


def with_layers(data: xr.Dataset) -> xr.Dataset:
    """Gives the sites an integer coordinate, unless the data uses its name for something else."""
    for axis, name in LAYERS.items():
        if axis in data.coords and name not in data.variables and name not in data.dims:
            layers = np.vectorize(layer_of, otypes=[np.int64])(data[axis].to_numpy())
            data = data.assign_coords({name: (data[axis].dims, layers)})
    return data


def sites_in(sites: xr.DataArray, layers: Any) -> str | list[str]:
    """The sites of one layer, a list of layers or a slice, which includes its end as xarray's do.

    One layer's only site is given alone, so that selecting it drops the axis.
    """
    names = sites.to_numpy().tolist()
    known = list(dict.fromkeys(map(layer_of, names)))
    if isinstance(layers, slice):
        stop = max(known) if layers.stop is None else layers.stop
        wanted = [layer for layer in range(layers.start or 0, stop + 1, layers.step or 1) if layer in known]
    else:
        wanted = np.atleast_1d(layers if np.ndim(layers) == 0 else list(layers)).tolist()
    if not wanted or not set(wanted) <= set(known):
        raise InputError(f"This result has no layer {layers!r}. It has {', '.join(map(str, sorted(known)))}.")
    chosen = [name for layer in wanted for name in names if layer_of(name) == layer]
    if len({name.split(".")[0] for name in chosen}) > 1:
        raise InputError(
            f"Layer {layers!r} is in the vision tower and in the language model. Choose with site=, as in "
            f".sel(site={chosen[-1]!r})."
        )
    is_one = not isinstance(layers, slice) and np.ndim(layers) == 0 and len(chosen) == 1
    return chosen[0] if is_one else chosen


def depths(sites: Iterable[Any]) -> list[tuple[int, float]]:
    """Keys that sort sites of several runs by depth, given one run's in forward order."""
    keys: list[tuple[int, float]] = []
    for site in sites:
        prefix = str(site).split(".")[0]
        part = PARTS.index(prefix) if prefix in PARTS else len(PARTS)
        follows_block = layer_of(site) < 0 and keys and keys[-1][0] == part and keys[-1][1] >= 0
        keys.append((part, np.inf if follows_block else layer_of(site)))
    return keys
