"""Chooses a result's plot by its kind."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

from vlm_lens.errors import InputError
from vlm_lens.viz import curves, lens, linear_probe, pca, sweep, units
from vlm_lens.viz.averages import PHOTO
from vlm_lens.viz.canvas import Canvas, PlotOptions
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.layers import LAYERS

# Each takes the result, a `Canvas` and options of its own, and returns `canvas.finish()`.
PLOTS: dict[str, Callable[..., Any]] = {
    "cka": curves.cka,
    "fourier": curves.fourier,
    "attention_mass": curves.attention_mass,
    "gates": curves.gates,
    "pca": pca.plot,
    "lens": lens.plot,
    "linear_probe": linear_probe.plot,
    "sweep": sweep.plot,
    "top_patches": units.top_patches,
    "feature_maps": units.feature_maps,
    "reconstruction": units.reconstruction,
}
OPTIONAL_AXES = {
    "pca": ("site",),
    "linear_probe": ("site", "label"),
    "lens": ("site", "rank", "transport"),
    "sweep": ("site", "edit", "patch"),
    "top_patches": ("site", "unit", "rank"),
    "feature_maps": ("site", "unit"),
    "reconstruction": ("modality",),
}


def plot(result: Drawable, **options: Any) -> Any:
    # A part chosen with `sel` may lack an axis that its kind's plot needs, so it is drawn as plain values.
    cut = {name for name, labels in result.dataset.coords.items() if not labels.ndim}
    optional = ("sample", PHOTO, result.meta.get("groupby"), *OPTIONAL_AXES.get(result.kind, ()))
    whole = not cut - {*optional, *LAYERS.values()}
    draw = PLOTS.get(result.kind, curves.values) if whole else curves.values
    shared = list(PlotOptions.__annotations__)
    own = list(signature(draw).parameters)[2:]
    if unknown := [name for name in options if name not in (*shared, *own)]:
        raise InputError(f"This plot has no option {unknown[0]!r}. It has {', '.join([*shared, *own])}.")
    canvas = Canvas(**{name: options.pop(name) for name in shared if name in options})
    return draw(result, canvas, **options)
