"""Plots of values by site: a user's probe, CKA, Fourier, attention mass and gates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colors
from matplotlib.cm import ScalarMappable

from vlm_lens.errors import InputError
from vlm_lens.stats.fourier import as_cutoff
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.groups import Group, Panel, draw_panels, entitle, groups, series_of
from vlm_lens.viz.sharing import DASHES, MOST_CURVES, Series, Shared, draw_curves, draw_maps
from vlm_lens.viz.style import SEQUENTIAL, plain, site_axis

MOST_FIELDS = 6
GATE_FIELDS = {"gate": "gate", "relative_norm": "update / stream, in norm"}
GATE_KINDS = {"attention": "attn_out", "MLP": "mlp_out"}
Show = str | Sequence[str] | None


def values(
    result: Drawable,
    canvas: Canvas,
    *,
    show: Show = None,
    together: bool | None = None,
    label: str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Any:
    """One panel a field: a curve for one axis, and a heat map for two. Further axes are averaged."""
    parts = groups(result, label)
    fields = [str(name) for name, array in parts[0].data.items() if array.dtype.kind in "biuf"]
    derived = {f"{name}_{end}" for name in fields for end in ("sem", "count")}
    fields = sorted((name for name in fields if name not in derived), key=lambda name: name != result.main)
    if not fields:
        canvas.panels(1, 1, 5.2, 1)[0].set_axis_off()
        return canvas.finish("This result has no numbers to draw. .to_pandas() lists it.")

    def draw(field: str, ax: Any, shown: list[Group]) -> None:
        name = plain(result.name if field == "value" and result.name else field)
        if parts[0].data[field].ndim < 2:
            draw_curves(ax, canvas, series_of(shown, field), name)
        else:
            further = parts[0].data[field].dims[2:]
            name += f", mean over {plain(', '.join(map(str, further)))}" * bool(further)
            scale = canvas.scale([part.data[field].mean(further) for part in parts], vmin=vmin, vmax=vmax)
            draw_maps(
                ax, canvas, [Series(one.name, one.data[field].mean(further)) for one in shown], name, scale
            )
        entitle(ax, shown)

    panels = {field: Panel(partial(draw, field)) for field in fields}
    draw_panels(canvas, parts, panels, show, together, most=MOST_FIELDS)
    return canvas.finish()


def cka(
    result: Drawable,
    canvas: Canvas,
    *,
    together: bool | None = None,
    label: str | None = None,
    vmin: float | None = None,
    vmax: float = 1,
) -> Any:
    parts = groups(result, label)
    settings = result.meta.get("settings", {})
    lowest = min(float(part.data["cka"].fillna(1).min()) for part in parts)
    vmin = min(np.floor(lowest * 10) / 10, 0.9) if vmin is None else vmin
    scale = canvas.scale([], signed=False, vmin=vmin, vmax=vmax)
    name = f"linear CKA ({'unbiased' if settings.get('unbiased') else 'biased'})"

    def draw(ax: Any, shown: list[Group]) -> None:
        draw_maps(ax, canvas, [Series(one.name, one.data["cka"].T) for one in shown], name, scale, "equal")
        entitle(ax, shown, f"{' and '.join(settings.get('tokens', ['all']))} tokens")

    draw_panels(canvas, parts, {"cka": Panel(draw)}, None, together, (5.4, 4.5))
    return canvas.finish()


def fourier(
    result: Drawable,
    canvas: Canvas,
    *,
    show: Show = None,
    together: bool | None = None,
    label: str | None = None,
) -> Any:
    def score(ax: Any, shown: list[Group]) -> None:
        draw_curves(ax, canvas, series_of(shown, "score"), "relative log amplitude")
        entitle(ax, shown, "Highest frequency against lowest", _sides(ax, shown))

    def spectrum(ax: Any, shown: list[Group]) -> None:
        data = shown[0].data
        sites = data["site"].to_numpy()
        shades = ScalarMappable(colors.Normalize(0, max(len(sites) - 1, 1)), canvas.cmap or SEQUENTIAL)
        cutoffs = np.asarray(as_cutoff(data["frequency"]))  # older files have no such coordinate
        for by_side in data["curve"].transpose("side", "site", "frequency").to_numpy():
            for depth, curve in enumerate(by_side):
                known = ~np.isnan(curve)
                ax.plot(cutoffs[known], curve[known], color=shades.to_rgba(np.array(depth)), lw=1, marker=".")
        ax.set(xlabel="cycles a token (the filters' cutoff)", ylabel="relative log amplitude")
        ax.set_xlim(0, as_cutoff(1))
        ax.grid(alpha=0.25)
        entitle(ax, shown, "Spectrum")
        site_axis(ax.figure.colorbar(shades, ax=ax).ax.yaxis, sites, most=7)

    panels = {"score": Panel(score), "spectrum": Panel(spectrum, shared=False)}
    draw_panels(canvas, groups(result, label), panels, show, together)
    return canvas.finish()


def _sides(ax: Any, parts: list[Group]) -> str:
    """Scores depend on their grids' size, so a panel says which it rests on, over all the runs that it shows."""
    sides = Shared.on(ax).notes
    for part in parts:
        sides.update(part.data["curve"].dropna("side", how="all")["side"].to_numpy().tolist())
    if len(sides) > 1:
        return f"grids of sides {min(sides)} to {max(sides)}"
    return f"grids of side {min(sides)}" if sides else ""


def attention_mass(
    result: Drawable,
    canvas: Canvas,
    *,
    show: Show = None,
    together: bool | None = None,
    label: str | None = None,
    segment: str | None = None,
) -> Any:
    """Every segment's curve, or only that of `segment`. Groups that share axes show one, by default the image."""
    parts = groups(result, label)
    segments = result.dataset["segment"].to_numpy().tolist()
    if segment not in (None, *segments):
        raise InputError(f"This result has no segment {segment!r}. It has {', '.join(segments)}.")
    one = segment or ("image" if "image" in segments else segments[0])
    place = segments.index(one)

    def mass(ax: Any, shown: list[Group]) -> None:
        if segment or len(shown) > 1:
            draw_curves(ax, canvas, series_of(shown, "mass", segment=place), plain(f"mass on {one}"))
        else:
            _draw_segments(ax, canvas, shown[0], label)
        if ax.lines:
            ax.set_ylim(0, 1.02)
        entitle(ax, shown, "Mean over the reply")

    def by_step(ax: Any, shown: list[Group]) -> None:
        scale = canvas.scale([part.data["by_step"].isel(segment=place) for part in parts])
        draw_maps(ax, canvas, series_of(shown, "by_step", segment=place), plain(f"mass on {one}"), scale)
        ax.set_title("Token by token")

    def by_image(ax: Any, shown: list[Group]) -> None:
        images = shown[0].data["image"].to_numpy()
        series = [
            series_of(shown, "by_image", image=i)[0]._replace(name=f"image {name}")
            for i, name in enumerate(images)
        ]
        draw_curves(ax, canvas, series, "attention mass")
        ax.set_title("By image")

    panels = {"mass": Panel(mass), "by_step": Panel(by_step, shared=False)}
    if result.dataset.sizes["image"] > 1:
        panels["by_image"] = Panel(by_image, shared=False)
    draw_panels(canvas, parts, panels, show, together, (5.6, 3.8))
    return canvas.finish()


def _draw_segments(ax: Any, canvas: Canvas, part: Group, run: str | None) -> None:
    """Roles keep their colours, so runs on the same axes differ in their dashes."""
    names = part.data["segment"].to_numpy().tolist()
    dashes = DASHES[Shared.on(ax).runs % len(DASHES)]
    series = []
    styles = []
    for place, (name, colour) in enumerate(zip(names, canvas.role_colours(names), strict=True)):
        (found,) = series_of([part], "mass", segment=place)
        if found.mean.any():
            series.append(found._replace(name=f"{run}, {name}" if run else name))
            styles.append({"color": colour, "ls": dashes})
    draw_curves(ax, canvas, series, "attention mass", styles)
    if ax.get_legend() and not canvas.given:
        ax.get_legend().set(loc="upper left", bbox_to_anchor=(1, 1))


def gates(
    result: Drawable,
    canvas: Canvas,
    *,
    show: Show = None,
    together: bool | None = None,
    label: str | None = None,
) -> Any:
    def draw(field: str, ax: Any, shown: list[Group]) -> None:
        kinds = [(number, kind) for number in range(len(shown)) for kind in GATE_KINDS]
        every = series_of(shown, field)
        series = [
            _of_kind(every[number], kind, named=len(shown) > 1 or bool(label)) for number, kind in kinds
        ]
        colours = canvas.colours(len(shown), len(Shared.on(ax).curves) // len(GATE_KINDS))
        styles = [{"color": colours[number], "ls": DASHES[kind == "MLP"]} for number, kind in kinds]
        draw_curves(ax, canvas, series, GATE_FIELDS[field], styles if len(shown) <= MOST_CURVES else None)
        if ax.lines:
            ax.axhline(0, color="black", lw=0.6)
        entitle(ax, shown)

    panels = {field: Panel(partial(draw, field)) for field in GATE_FIELDS}
    draw_panels(canvas, groups(result, label), panels, show, together)
    return canvas.finish()


def _of_kind(series: Series, kind: str, named: bool) -> Series:
    """The gates of one kind, by block."""
    sites = [str(site) for site in series.mean["site"].to_numpy()]
    blocks = list(dict.fromkeys(site.rpartition(".")[0] + "." for site in sites))
    mine = [site for site in sites if site.endswith(GATE_KINDS[kind])]

    def by_block(array: xr.DataArray) -> xr.DataArray:
        chosen = array.sel(site=mine).assign_coords(site=[site.rpartition(".")[0] + "." for site in mine])
        return chosen.reindex(site=blocks)

    error = None if series.error is None else by_block(series.error)
    return Series(f"{series.name}, {kind}" if named else kind, by_block(series.mean), error)
