"""The layer that a site's name gives: as a coordinate of results, and as the order of a shared axis."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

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


def depths(sites: Iterable[Any]) -> list[tuple[int, float]]:
    """Keys that sort sites of several runs by depth, given one run's in forward order."""
    keys: list[tuple[int, float]] = []
    for site in sites:
        prefix = str(site).split(".")[0]
        part = PARTS.index(prefix) if prefix in PARTS else len(PARTS)
        follows_block = layer_of(site) < 0 and keys and keys[-1][0] == part and keys[-1][1] >= 0
        keys.append((part, np.inf if follows_block else layer_of(site)))
    return keys
