"""Chooses a result's plot by its kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vlm_lens.viz import curves, lens, pca, sweep
from vlm_lens.viz.averages import PHOTO
from vlm_lens.viz.drawable import Drawable

PLOTS: dict[str, Callable[..., Any]] = {
    "cka": curves.cka,
    "fourier": curves.fourier,
    "attention_mass": curves.attention_mass,
    "gates": curves.gates,
    "pca": pca.plot,
    "lens": lens.plot,
    "sweep": sweep.plot,
}
OPTIONAL_AXES = {"pca": ("site",), "lens": ("site", "rank", "transport"), "sweep": ("site", "edit", "patch")}


def plot(result: Drawable, **options: Any) -> Any:
    # A part chosen with `sel` may lack an axis that its kind's plot needs, so it is drawn as plain values.
    cut = {name for name, labels in result.dataset.coords.items() if not labels.ndim}
    whole = not cut - {"sample", PHOTO, result.meta.get("groupby"), *OPTIONAL_AXES.get(result.kind, ())}
    draw = PLOTS.get(result.kind, curves.values) if whole else curves.values
    return draw(result, **options)
