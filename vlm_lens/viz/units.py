"""Plots of neurons, directions and SAE features: their top patches, their maps, and an SAE's error."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.patches import Rectangle

from vlm_lens.data.previews import Preview, open_preview
from vlm_lens.errors import InputError
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.lens_views import transport_caption, views
from vlm_lens.viz.overlay import HEAT, draw, photo_panels
from vlm_lens.viz.style import plain, shortened

EDGES = ("x0", "y0", "x1", "y1")
OUTLINE = "#ff9d1a"
CROP_PIXELS = 160
LABEL_WIDTH = 2.1  # in crops
MOST_VIEWS = 4
MOST_MAPS = 4  # for each view
MEASURES = {"unexplained": "share of variance unexplained", "l0": "features that fire on a token"}


def top_patches(result: Drawable, canvas: Canvas, *, most: int = 8, context: float = 3) -> Any:
    """A row of crops for each unit, each `context` patches wide. `result.sel(unit=[...])` chooses the units.

    Of more than `most` units, it draws those whose patches are strongest on average.
    """
    if most < 1 or context < 1:
        raise InputError(f"most and context must be at least 1, not {most} and {context}.")
    data = _with_axes(result.dataset, "unit", "rank")
    rows = _units_to_draw(data, canvas.most(most), result.meta.get("groupby"))
    ranks = min(data.sizes["rank"], 12)
    axes = canvas.panels(len(rows), 1, 1.15 * (LABEL_WIDTH + ranks), 1.2 + 0.4 / len(rows))
    for ax, unit in zip(axes, rows, strict=True):
        for rank in range(ranks):
            _draw_crop(ax, rank, unit.isel(rank=rank), result.photos, context)
        if unit["activation"].isnull().all():
            ax.text(0.1, 0.5, "It never fired.", va="center", color="grey")
        ax.text(
            -0.05, 0.5, _unit_label(unit.isel(rank=0), result.meta), ha="right", va="center", size="small"
        )
        ax.set(xlim=(-LABEL_WIDTH, ranks), ylim=(1, 0), aspect="equal")
        ax.set_axis_off()
    count = len(set(map(_name, rows)))
    part = f"; {count} of {data.sizes['unit']:,} shown" * (count < data.sizes["unit"])
    lines = [f"Top patches at {data['site'].item()}{part}"]
    if "word" in data:
        lines.append(f"Words: {transport_caption(result)}")
    return canvas.finish("\n".join(map(plain, lines)))


def _units_to_draw(data: xr.Dataset, most: int, groupby: str | None) -> list[xr.Dataset]:
    """A unit has a row for each group."""
    groups = [data.isel({groupby: i}) for i in range(data.sizes[groupby])] if groupby in data.dims else [data]
    places = np.arange(data.sizes["unit"])
    if len(places) > (room := max(1, most // len(groups))):
        strength = (
            abs(data["activation"]).fillna(0).mean([dim for dim in data["activation"].dims if dim != "unit"])
        )
        places = np.argsort(-strength.to_numpy(), kind="stable")[:room]
    return [group.isel(unit=place) for place in places for group in groups]


def _unit_label(unit: xr.Dataset, meta: dict[str, Any]) -> str:
    lines = [f"{meta['units']} {shortened(_name(unit), 20)}"]
    if (field := meta.get("groupby")) in unit.coords:
        lines.append(shortened(f"{field}: {unit[field].item()}"))
    side = "below" if meta.get("settings", {}).get("lowest") else "above"
    lines.append(f"{side} 0 on {100 * float(unit['frequency']):.3g}% of patches")
    if "word" in unit:
        words = [
            f"“{shortened(word.strip() or word, 16)}”" for word in unit["word"].to_numpy().ravel() if word
        ]
        lines += textwrap.wrap(" ".join(words), 32, max_lines=3, placeholder=" …")
    return "\n".join(map(plain, lines))


def _draw_crop(
    ax: Any, place: int, patch: xr.Dataset, photos: dict[str, list[Preview]], context: float
) -> None:
    """In the unit square that begins at x = `place`."""
    if np.isnan(activation := float(patch["activation"])):
        return
    if (picture := int(patch["picture"])) < 0:
        name = plain(str(patch["sample_id"].item())[-14:])
        ax.text(place + 0.5, 0.5, name, ha="center", va="center", fontsize="xx-small")
    else:
        crop, (x0, y0, x1, y1) = crop_around(
            photos[patch["sample_id"].item()][picture],
            np.array([float(patch[edge]) for edge in EDGES]),
            context,
        )
        ax.imshow(crop, extent=(place + 0.02, place + 0.98, 0.98, 0.02))
        corner = (place + 0.02 + 0.96 * x0, 0.02 + 0.96 * y0)
        ax.add_patch(Rectangle(corner, 0.96 * (x1 - x0), 0.96 * (y1 - y0), fill=False, color=OUTLINE, lw=1.5))
    backing = {"facecolor": "black", "alpha": 0.6, "lw": 0, "pad": 1}
    ax.text(
        place + 0.05, 0.95, f"{activation:.3g}", color="white", fontsize="x-small", va="bottom", bbox=backing
    )


def crop_around(photo: Preview, box: np.ndarray, context: float) -> tuple[Any, np.ndarray]:
    """A square of the photo about the box, and the box in shares of that square. It moves inwards at an edge."""
    size = np.array([photo["width"], photo["height"]], dtype=float)
    longest = (box[2:] - box[:2]).max()
    side = max(longest, min(context * max(longest, size.min() / 12), size.min()))
    start = ((box[:2] + box[2:] - side) / 2).clip(np.minimum(0, size - side), np.maximum(0, size - side))
    picture = open_preview(photo)
    scale = np.tile(np.array(picture.size) / size, 2)
    left, top, right, bottom = np.rint(np.r_[start, start + side] * scale).astype(int)
    crop = picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return crop.resize((CROP_PIXELS, CROP_PIXELS)), (box - np.tile(start, 2)) / side


def feature_maps(
    result: Drawable, canvas: Canvas, *, vmin: float | None = None, vmax: float | None = None
) -> Any:
    """A panel for each of the first few views and units. A unit has one colour scale over all its photos."""
    if not (every := views(result)):
        raise InputError(
            "Only the first samples keep their photos. Choose among those, or probe this one alone."
        )
    data = _with_axes(result.dataset, "unit")
    units = data["unit"].to_numpy()[: canvas.most(MOST_MAPS)]
    shown = every[: canvas.most(MOST_VIEWS * len(units)) // len(units)]
    cells = [(view, unit) for view in shown for unit in units]
    shape = max(view.photo["height"] / view.photo["width"] for view in shown)
    axes = photo_panels(canvas, len(cells), len(units) if len(units) > 1 else len(shown), 3.6, shape)
    for ax, (view, unit) in zip(axes, cells, strict=True):
        everywhere = data["activation"].sel(unit=unit).to_numpy()
        scale = canvas.scale(everywhere if np.nanmax(abs(everywhere)) else [0, 1], None, vmin, vmax, HEAT)
        values = _with_axes(view.data, "unit")["activation"].sel(unit=unit).to_numpy().ravel()
        drawn = draw(ax, view.photo, view.boxes, values, **scale)
        ax.set_title(plain(shortened(view.title, 36)), fontsize="medium")
        label = plain(f"{result.meta['units']} {shortened(unit)}")
        canvas.colourbar(drawn, ax, label, location="bottom", shrink=0.8)
    cut = len(every) > len(shown) or data.sizes["unit"] > len(units)
    part = f"; {len(shown)} of {len(every)} views, {len(units)} of {data.sizes['unit']} units" * cut
    return canvas.finish(plain(f"Activation at {data['site'].item()}{part}"))


def reconstruction(result: Drawable, canvas: Canvas) -> Any:
    """The error and the sparsity, for image and text tokens."""
    measures = list(MEASURES.items())[: canvas.most(len(MEASURES))]
    for ax, (name, label) in zip(canvas.panels(len(measures), None, 3.6, 3.4), measures, strict=True):
        values = _with_axes(result.dataset, "modality")[name].to_series().dropna()
        keys = [key if isinstance(key, tuple) else (key,) for key in values.index]
        colours = canvas.role_colours(list(values.index.get_level_values("modality")))
        bars = ax.bar(range(len(values)), values, color=colours)
        ax.bar_label(bars, fmt="%.3g")
        ax.set_xticks(range(len(values)), ["\n".join(plain(shortened(part)) for part in key) for key in keys])
        ax.set(ylabel=label, xlabel="tokens")
        ax.margins(y=0.12)
    return canvas.finish(plain(f"Reconstruction by the SAE at {result.meta['site']}"))


def _with_axes(data: xr.Dataset, *axes: str) -> xr.Dataset:
    """Puts back those that `sel` took away."""
    return data.expand_dims([axis for axis in axes if axis not in data.dims])


def _name(unit: xr.Dataset) -> str:
    return str(unit["unit"].item())
