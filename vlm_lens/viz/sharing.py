"""Curves and heat maps of several groups or runs on one pair of axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.ticker import MaxNLocator

from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.layers import depths
from vlm_lens.viz.style import legend, name_ticks, plain, short_names, short_site_axis, shortened, site_axis

MOST_CURVES = 10  # matplotlib's colours repeat after this many, so more groups are the rows of a heat map
MOST_NAMED_ROWS = 50
MOST_TILES = 400
CHOSEN = "token_chosen"  # labels the steps of a reply
DASHES = ("-", "--", ":", "-.")


class Series(NamedTuple):
    name: str
    mean: xr.DataArray
    error: xr.DataArray | None = None
    ends: tuple[xr.DataArray, xr.DataArray] | None = None  # of an interval, in place of the error

    @property
    def band(self) -> tuple[xr.DataArray, xr.DataArray] | None:
        return self.ends if self.error is None else (self.mean - self.error, self.mean + self.error)


@dataclass
class _Curve:
    series: Series
    places: list[Any]  # the labels along its axis; for sites, their short names
    line: Any
    band: Any = None


@dataclass
class Shared:
    """What our plots have drawn on a pair of axes, so that a later run lines up with the earlier ones."""

    curves: list[_Curve] = field(default_factory=list)
    order: dict[Any, Any] = field(default_factory=dict)  # of each place along the x axis
    runs: int = 0
    title: str = ""
    notes: set[Any] = field(default_factory=set)  # whatever a title must say of all the runs

    @staticmethod
    def on(ax: Any) -> Shared:
        found: Shared | None = getattr(ax, "_vlm_lens_shared", None)
        if found is None or any(
            curve.line not in ax.lines for curve in found.curves
        ):  # the axes were cleared
            found = ax._vlm_lens_shared = Shared()
        return found


def draw_curves(
    ax: Any,
    canvas: Canvas,
    series: Sequence[Series],
    label: str,
    styles: Sequence[dict[str, Any]] | None = None,
) -> None:
    """One run's curves along one axis, with bands of one standard error, beside any that `ax` has already.

    Sites are matched by their layer, so runs may differ in their sites and depth.
    """
    if styles is None and len(series) > MOST_CURVES:
        _draw_rows(ax, canvas, series, label)
        return
    shared = Shared.on(ax)
    styles = styles or [{"color": colour} for colour in canvas.colours(len(series), len(shared.curves))]
    dim = str(series[0].mean.dims[0]) if series[0].mean.ndim else ""
    for one, style in zip(series, styles, strict=True):
        order = _order(one, dim, len(shared.order))
        shared.order = order | shared.order
        if not dim.endswith("site") and all(isinstance(place, str) for place in order):
            style = {"ls": "None", "markersize": 6, **style}  # nothing lies between two names
        (line,) = ax.plot([], [], **{"marker": "o", "markersize": 3, "label": plain(one.name), **style})
        shared.curves.append(_Curve(one, list(order), line))
    shared.runs += 1
    _place(ax, shared, dim)
    ax.set_ylabel(label if series[0].error is None else f"{label} (mean ± s.e.)")
    ax.grid(alpha=0.25)
    named = [curve for curve in shared.curves if curve.series.name]
    if dim and named and len(shared.curves) > 1:
        legend(
            ax,
            [curve.line for curve in named],
            [shortened(curve.series.name, 48) for curve in named],
            handlelength=3,
        )


def _order(series: Series, dim: str, known: int) -> dict[Any, Any]:
    """Each of a curve's places, with a key to sort it among those of others."""
    if not dim:  # single numbers stand side by side
        return {series.name or " " * known: (2, known)}
    labels = series.mean[dim].to_numpy().tolist()
    if dim.endswith("site"):
        return {name: (0, *depth) for name, depth in zip(short_names(labels), depths(labels), strict=True)}
    if len(set(labels)) < len(labels):
        labels = list(range(len(labels)))
    return {name: (2, known + i) if isinstance(name, str) else (1, name) for i, name in enumerate(labels)}


def _place(ax: Any, shared: Shared, dim: str) -> None:
    """Puts every curve's points at their places, which a new curve may have moved."""
    own = shared.curves[0].places
    places = own if set(own) == set(shared.order) else sorted(shared.order, key=shared.order.__getitem__)
    numeric = not any(isinstance(place, str) for place in places)
    where = {place: place if numeric else number for number, place in enumerate(places)}
    for curve in shared.curves:
        x = np.array([where[place] for place in curve.places])
        along = x.argsort()
        mean = np.atleast_1d(curve.series.mean)[along]
        curve.line.set_data(x[along], mean)
        if curve.band is not None:
            curve.band.remove()
    ax.relim()
    for curve in shared.curves:
        if band := curve.series.band:
            x = curve.line.get_xdata()
            along = np.argsort([where[place] for place in curve.places])
            low, high = (np.atleast_1d(end)[along] for end in band)
            colour = curve.line.get_color()
            if len(x) > 1 and curve.line.get_linestyle() != "None":
                curve.band = ax.fill_between(x, low, high, color=colour, alpha=0.2, lw=0)
            else:
                curve.band = ax.vlines(x, low, high, color=colour)
    ax.autoscale_view()
    if dim.endswith("site"):
        short_site_axis(ax.xaxis, places, most=9)
    else:
        label_axis(ax.xaxis, dim, places, at_values=numeric)


def _draw_rows(ax: Any, canvas: Canvas, series: Sequence[Series], label: str) -> None:
    rows = np.stack([np.atleast_1d(one.mean) for one in series])
    image = ax.imshow(rows, aspect="auto", interpolation="nearest", **canvas.scale(rows))
    canvas.colourbar(image, ax, label)
    grouping, names = _without_field([one.name for one in series])
    name_ticks(ax.yaxis, names, MOST_NAMED_ROWS)
    ax.set_ylabel(grouping)
    ax.tick_params(axis="y", labelsize="x-small")
    ax.set_xticks([])
    for dim in series[0].mean.dims:
        label_axis(ax.xaxis, str(dim), series[0].mean[dim].to_numpy().tolist())


def _without_field(names: list[str]) -> tuple[str, list[str]]:
    """Where there is little room, "task = ocr" and "task = count" become "task", with "ocr" and "count"."""
    field_name, joint, _ = names[0].partition(" = ")
    if not (joint and all(name.startswith(field_name + joint) for name in names)):
        return "group", names
    return plain(field_name), [name.removeprefix(field_name + joint) for name in names]


def label_axis(axis: Any, dim: str, labels: Sequence[Any], at_values: bool = False) -> None:
    """For an axis whose entries stand at 0, 1, 2 and so on, or with `at_values` at their own numbers."""
    if dim.endswith("site"):
        site_axis(axis, labels, most=8)
        return
    axis.set_label_text(plain(dim))
    if at_values or list(labels) == list(range(len(labels))):
        axis.set_major_locator(MaxNLocator("auto", integer=all(isinstance(x, int) for x in labels)))
    else:
        name_ticks(axis, [f"{x:.3g}" if isinstance(x, float) else x for x in labels], 16)


def draw_maps(
    ax: Any, canvas: Canvas, series: Sequence[Series], label: str, scale: dict[str, Any], aspect: str = "auto"
) -> None:
    """A heat map with its first axis across. Several are tiles in a grid, each under its name."""
    style = {"origin": "lower", "interpolation": "nearest", "aspect": aspect, **scale}
    first = series[0].mean
    if len(series) == 1:
        image = ax.imshow(first.T, **style)
        for axis, dim in zip((ax.xaxis, ax.yaxis), first.dims, strict=True):
            label_axis(axis, str(dim), first[dim].to_numpy().tolist())
            if CHOSEN in first.coords and first[CHOSEN].dims == (dim,):
                name_ticks(axis, [str(token).strip() or "␣" for token in first[CHOSEN].to_numpy()], 20)
                axis.set_label_text("token chosen")
    else:
        image = _draw_tiles(ax, series, style)
    canvas.colourbar(image, ax, label)


def _draw_tiles(ax: Any, series: Sequence[Series], style: dict[str, Any]) -> Any:
    """On one pair of axes, since a hundred with their ticks take a minute to lay out."""
    shown = series[:MOST_TILES]
    columns = math.ceil(math.sqrt(len(shown)))
    rows = -(-len(shown) // columns)
    size = float(np.clip(60 / columns, 4, 9))
    grouping, names = _without_field([one.name for one in shown])
    for number, one in enumerate(shown):
        x = number % columns
        y = -(number // columns)
        image = ax.imshow(one.mean.T, extent=(x + 0.1, x + 0.9, y - 1, y - 0.2), **style)
        ax.text(
            x + 0.5, y - 0.18, plain(shortened(names[number], 18)), ha="center", va="bottom", fontsize=size
        )
    across, up = (_span(series[0].mean[dim]) for dim in series[0].mean.dims)
    part = f"; the first {len(shown)} of {len(series)} groups" if len(shown) < len(series) else ""
    ax.set(xlim=(0, columns), ylim=(-rows, 0), xticks=[], yticks=[], frame_on=False)
    ax.set(xlabel=f"a tile for each {grouping}: {across}{part}", ylabel=up)
    return image


def _span(labels: xr.DataArray) -> str:
    is_site = str(labels.name).endswith("site")
    names = short_names(labels.to_numpy()) if is_site else labels.to_numpy().tolist()
    return plain(f"{'site' if is_site else labels.name} {shortened(names[0])} to {shortened(names[-1])}")
