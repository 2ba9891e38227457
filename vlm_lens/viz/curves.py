"""Plots of values by site: a user's probe, CKA, Fourier, attention mass and gates."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps, colors
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import MaxNLocator

from vlm_lens.stats.fourier import as_cutoff
from vlm_lens.viz.averages import average
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.style import Figure, legend, line, panels, plain, site_axis

MOST_FIELDS = 6
GATE_FIELDS = {"gate": "gate", "relative_norm": "update's norm / stream's norm"}


def values(result: Drawable) -> Figure:
    """One panel a field: a curve for one axis, and a heat map for two. Further axes are averaged."""
    parts = groups(result)
    fields = [str(name) for name, array in parts[0][1].items() if array.dtype.kind in "biuf"]
    fields = [
        name
        for name in fields
        if not any(name == f"{other}_{end}" for other in fields for end in ("sem", "count"))
    ]
    figure, axes = panels(len(parts), max(len(fields[:MOST_FIELDS]), 1))
    for row, (title, data) in zip(axes, parts, strict=True):
        for ax, name in zip(row, fields, strict=False):
            label = plain(result.name if name == "value" and result.name else name)
            _any_array(ax, data[name], data.get(f"{name}_sem"), label)
            ax.set_title(title)
    return figure


def _any_array(ax: Any, array: xr.DataArray, error: xr.DataArray | None, label: str) -> None:
    if array.ndim > 2:
        array, label = (
            array.mean(array.dims[2:]),
            f"{label}, mean over {plain(', '.join(map(str, array.dims[2:])))}",
        )
    if array.ndim == 2:
        image = ax.imshow(array.T, aspect="auto", origin="lower", interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, label=label)
    else:
        line(ax, np.atleast_1d(array), None if error is None else np.atleast_1d(error))
        ax.set_ylabel(label if error is None else f"{label} (mean ± s.e.)")
    for axis, dim in zip((ax.xaxis, ax.yaxis), array.dims, strict=False):
        if str(dim).endswith("site"):
            site_axis(axis, array[dim].values)
        else:
            axis.set_label_text(plain(dim))
            axis.set_major_locator(MaxNLocator(integer=True))


def cka(result: Drawable, vmin: float | None = None) -> Figure:
    parts = groups(result)
    settings = result.meta.get("settings", {})
    figure, axes = panels(1, len(parts), 5.4, 4.5)
    lowest = min(float(data["cka"].fillna(1).min()) for _, data in parts)
    vmin = min(np.floor(lowest * 10) / 10, 0.9) if vmin is None else vmin
    for ax, (title, data) in zip(axes[0], parts, strict=True):
        image = ax.imshow(data["cka"], origin="lower", vmin=vmin, vmax=1, interpolation="nearest")
        site_axis(ax.xaxis, data["other_site"].values)
        site_axis(ax.yaxis, data["site"].values)
        ax.set_title(title or f"{' and '.join(settings.get('tokens', ['all']))} tokens")
    figure.colorbar(
        image, ax=axes[0], label=f"linear CKA ({'unbiased' if settings.get('unbiased') else 'biased'})"
    )
    return figure


def fourier(result: Drawable) -> Figure:
    parts = groups(result)
    figure, axes = panels(len(parts), 2, sharey="col")
    for (left, right), (title, data) in zip(axes, parts, strict=True):
        sites = data["site"].values
        line(left, data["score"], data.get("score_sem"))
        site_axis(left.xaxis, sites)
        left.set(
            title=f"{title or 'Highest frequency against lowest'}\n{_sides(data)}",
            ylabel="relative log amplitude (mean ± s.e.)",
        )
        shades = ScalarMappable(colors.Normalize(0, max(len(sites) - 1, 1)), colormaps["viridis"])
        for by_side in data["curve"].transpose("side", "site", "frequency"):
            for depth, curve in enumerate(by_side):
                curve = curve.dropna("frequency")
                cutoffs = as_cutoff(curve["frequency"])  # older files have no such coordinate
                right.plot(cutoffs, curve, color=shades.to_rgba(np.array(depth)), lw=1, marker=".")
        right.set(
            title="Spectrum",
            xlabel="cycles a token (the filters' cutoff)",
            ylabel="relative log amplitude",
            xlim=(0, as_cutoff(1)),
        )
        right.grid(alpha=0.25)
        site_axis(figure.colorbar(shades, ax=right).ax.yaxis, sites, most=7)
    return figure


def _sides(data: xr.Dataset) -> str:
    """Scores depend on their grids' size, so a panel says which it rests on."""
    sides = data["curve"].dropna("side", how="all")["side"].to_numpy()
    return f"grids of side {sides[0]}" if len(sides) == 1 else f"grids of sides {sides[0]} to {sides[-1]}"


def attention_mass(result: Drawable) -> Figure:
    parts = groups(result)
    several = parts[0][1].sizes["image"] > 1
    figure, axes = panels(len(parts), 3 if several else 2, 5.6, sharey="col")
    for row, (title, data) in zip(axes, parts, strict=True):
        shown = {
            name: line(row[0], data["mass"][:, i], _column(data, "mass_sem", i), color=f"C{i}")
            for i, name in enumerate(data["segment"].values)
            if data["mass"][:, i].any()
        }
        legend(row[0], list(shown.values()), list(shown), loc="upper left", bbox_to_anchor=(1, 1))
        site_axis(row[0].xaxis, data["site"].values, most=8)
        row[0].set(
            title=title or "Mean over the reply", ylabel="attention mass (mean ± s.e.)", ylim=(0, 1.02)
        )
        _any_array(row[1], data["by_step"].sel(segment="image"), None, "mass on the image segment")
        row[1].set(title="On the image, token by token", ylabel="generated token")
        if several:
            lines = [
                line(row[2], data["by_image"][:, i], _column(data, "by_image_sem", i))
                for i in data["image"].values
            ]
            legend(row[2], lines, [f"image {i}" for i in data["image"].values])
            site_axis(row[2].xaxis, data["site"].values)
            row[2].set(title="By image", ylabel="attention mass (mean ± s.e.)")
    return figure


def gates(result: Drawable) -> Figure:
    parts = groups(result)
    figure, axes = panels(len(parts), len(GATE_FIELDS))
    for row, (title, data) in zip(axes, parts, strict=True):
        sites = [str(site) for site in data["site"].to_numpy()]
        blocks = list(dict.fromkeys(site.rpartition(".")[0] + "." for site in sites))
        for ax, (field, label) in zip(row, GATE_FIELDS.items(), strict=True):
            curves = {}
            for name, ending in (("attention", "attn_out"), ("MLP", "mlp_out")):
                values = np.full((2, len(blocks)), np.nan)
                for i, site in enumerate(sites):
                    if site.endswith(ending):
                        column = blocks.index(site.rpartition(".")[0] + ".")
                        values[:, column] = data[field][i], data[f"{field}_sem"][i]
                curves[name] = line(ax, *values)
            ax.axhline(0, color="black", lw=0.6)
            ax.set(ylabel=label, title=title)
            site_axis(ax.xaxis, blocks)
            legend(ax, list(curves.values()), list(curves))
    return figure


def groups(result: Drawable) -> list[tuple[str, xr.Dataset]]:
    """Each group's title and means. A per-sample result is averaged here, with standard errors."""
    data = result.dataset
    field = result.meta.get("groupby")
    if field not in data.coords or not data[field].ndim:
        return [("", _averaged(data))]
    labels = data[field].to_numpy().tolist()
    dim = data[field].dims[0]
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


def _column(data: xr.Dataset, name: str, index: int) -> xr.DataArray | None:
    return data[name][:, index] if name in data else None
