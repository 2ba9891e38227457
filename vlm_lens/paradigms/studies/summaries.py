"""A few numbers for what each probe's figure shows, so that runs and seeds can be tabulated."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import xarray as xr

from vlm_lens.results.result import Result
from vlm_lens.viz.groups import groups
from vlm_lens.viz.style import plain


def summarise(results: Mapping[str, Result]) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, result in results.items():
        for title, data in by_group(result) if result.kind in SUMMARIES else ():
            if data.sizes["site"]:
                label = f"{name} ({title})" if title else name
                numbers |= {f"{label}: {key}": float(x) for key, x in SUMMARIES[result.kind](data).items()}
    return numbers


def by_group(result: Result, language_only: bool = True) -> list[tuple[str, xr.Dataset]]:
    """Each group's means. Depth is compared within the language model, so other sites are left out."""
    parts = [
        (plain(title), data if "site" in data.dims else data.expand_dims("site"))
        for title, data in groups(result)
    ]
    kept = [site for site in parts[0][1]["site"].values if str(site).startswith("blocks.")]
    axes = {axis: kept for axis in ("site", "other_site") if axis in parts[0][1].dims}
    return [(title, data.sel(axes)) for title, data in parts] if language_only else parts


def layers(data: xr.Dataset) -> list[int]:
    return [int(str(site).split(".")[1]) for site in data["site"].values]


def _cka(data: xr.Dataset) -> dict[str, float]:
    cka = data["cka"].transpose("site", ...).values
    ends = {"first and last": cka[0, -1]} if len(cka) > 1 else {}
    return _between_neighbours("neighbours", np.diagonal(cka, 1), data) | ends


def _between_neighbours(name: str, steps: np.ndarray, data: xr.Dataset) -> dict[str, float]:
    """Only of adjacent layers: sites further apart would differ more for that reason alone."""
    adjacent = np.diff(layers(data)) == 1
    return {name: steps[adjacent].mean()} if adjacent.any() else {}


def _fourier(data: xr.Dataset) -> dict[str, float]:
    score = data["score"].values
    ends = {"first": score[0], "mean": score.mean(), "last": score[-1]}
    return ends | _between_neighbours("mean step", np.abs(np.diff(score)), data)


def _pca(data: xr.Dataset) -> dict[str, float]:
    cosine = data["centroid_cosine"].values
    angle = data["principal_angle"].sel(angle=1).values
    return {
        "first cosine": cosine[0],
        "last cosine": cosine[-1],
        "first angle": angle[0],
        "last angle": angle[-1],
    }


def _attention(data: xr.Dataset) -> dict[str, float]:
    halves = np.array_split(data["mass"].sel(segment="image").values, 2)
    return {
        f"image, {name} half": x.mean() for name, x in zip(("first", "second"), halves, strict=True) if len(x)
    }


def gate_kinds(data: xr.Dataset) -> dict[str, xr.Dataset]:
    on_mlp = np.array(["mlp" in site for site in data["site"].values], dtype=bool)
    return {kind: data.isel(site=x) for kind, x in (("attention", ~on_mlp), ("FFN", on_mlp)) if x.any()}


def _gates(data: xr.Dataset) -> dict[str, float]:
    return {f"{kind}, mean size": np.abs(x["gate"].values).mean() for kind, x in gate_kinds(data).items()}


SUMMARIES: dict[str, Callable[[xr.Dataset], dict[str, float]]] = {
    "cka": _cka,
    "fourier": _fourier,
    "pca": _pca,
    "attention_mass": _attention,
    "gates": _gates,
}
