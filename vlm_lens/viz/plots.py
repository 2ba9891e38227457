"""Chooses a result's plot by its kind."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

from vlm_lens.errors import InputError
from vlm_lens.viz import curves, lens, linear_probe, pca, sweep, text_lens, units, word_maps
from vlm_lens.viz.canvas import Canvas, PlotOptions
from vlm_lens.viz.drawable import Drawable

# Each takes the result, a `Canvas` and options of its own, and returns `canvas.finish()`.
PLOTS: dict[str, Callable[..., Any]] = {
    "cka": curves.cka,
    "fourier": curves.fourier,
    "attention_mass": curves.attention_mass,
    "gates": curves.gates,
    "pca": pca.plot,
    "lens": lens.plot,
    "linear_probe": linear_probe.plot,
    "text_lens": text_lens.plot,
    "word_maps": word_maps.plot,
    "word_confidence": word_maps.confidence,
    "sweep": sweep.plot,
    "top_patches": units.top_patches,
    "feature_maps": units.feature_maps,
    "reconstruction": units.reconstruction,
}
# A part chosen with `sel` may lack an axis that its kind's plot needs, and is then drawn as plain values.
NEEDED_AXES = {
    "cka": {"site", "other_site"},
    "fourier": {"site", "side", "frequency"},
    "attention_mass": {"site", "step", "segment", "image"},
    "gates": {"site"},
    "pca": {"modality", "point", "component", "angle"},
    "lens": {"patch"},
    "word_maps": {"patch"},
    "feature_maps": {"patch"},
}


def has_own_plot(result: Drawable) -> bool:
    return result.kind in PLOTS and NEEDED_AXES.get(result.kind, set()) <= set(result.dataset.dims)


def plot(result: Drawable, **options: Any) -> Any:
    draw = PLOTS[result.kind] if has_own_plot(result) else curves.values
    shared = list(PlotOptions.__annotations__)
    own = list(signature(draw).parameters)[2:]
    if unknown := [name for name in options if name not in (*shared, *own)]:
        raise InputError(f"This plot has no option {unknown[0]!r}. It has {', '.join([*shared, *own])}.")
    canvas = Canvas(**{name: options.pop(name) for name in shared if name in options})
    return draw(result, canvas, **options)
