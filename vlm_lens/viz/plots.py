"""Chooses a result's plot by its kind."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from vlm_lens.results.averages import PHOTO, average
from vlm_lens.viz.style import plain

if TYPE_CHECKING:
    from vlm_lens.results.result import Result

# Kind: "module.function" beside this file, which takes the result and returns a figure.
PLOTS = {
    "values": "curves.values",
    "cka": "curves.cka",
    "fourier": "curves.fourier",
    "attention_mass": "curves.attention_mass",
    "gates": "gates.plot",
    "pca": "pca.plot",
    "lens": "lens.plot",
    "sweep": "sweep.plot",
}
OPTIONAL_AXES = {"pca": ("site",), "lens": ("site", "rank", "transport"), "sweep": ("site", "edit", "patch")}


def plot(result: Result, **options: Any) -> Any:
    # A part chosen with `sel` may lack an axis that its kind's plot needs, so it is drawn as plain values.
    cut = {name for name, labels in result.dataset.coords.items() if not labels.ndim}
    whole = not cut - {"sample", PHOTO, result.meta.get("groupby"), *OPTIONAL_AXES.get(result.kind, ())}
    module, function = PLOTS.get(result.kind if whole else "values", PLOTS["values"]).split(".")
    return getattr(importlib.import_module(f"vlm_lens.viz.{module}"), function)(result, **options)


def groups(result: Result) -> list[tuple[str, xr.Dataset]]:
    """Each group's title and means. A per-sample result is averaged here, with standard errors."""
    data, field = result.dataset, result.meta.get("groupby")
    if field not in data.coords or not data[field].ndim:
        return [("", _averaged(data))]
    labels, dim = data[field].to_numpy().tolist(), data[field].dims[0]
    parts = {
        label: data.isel({dim: np.array([x == label for x in labels])}) for label in dict.fromkeys(labels)
    }
    return [
        (plain(f"{field} = {label}"), _averaged(part.squeeze(field) if field in part.dims else part))
        for label, part in parts.items()
    ]


def _averaged(data: xr.Dataset) -> xr.Dataset:
    if "sample" not in data.dims:
        return data
    arrays = {}
    for name, array in data.items():
        if "sample" not in array.dims:
            arrays[name] = array
        elif array.dtype.kind in "biuf":
            found = average(array)
            arrays |= {name: found.mean, f"{name}_sem": found.error}
    return xr.Dataset(arrays)
