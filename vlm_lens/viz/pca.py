"""Image and text tokens on shared principal axes, across depth."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from vlm_lens.viz.curves import groups
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.style import Figure, legend, line, short_names, site_axis

COLOURS = {"image": "#d62728", "text": "#1f77b4"}


def plot(result: Drawable, panels: int = 5, interactive: bool = False) -> Any:
    """`interactive` gives a plotly figure in 3-D, with a slider over sites."""
    if interactive:
        return _interactive(groups(result))
    parts = groups(result)
    figure = Figure(figsize=(12, 5.8 * len(parts)), layout="constrained")
    for part, (title, data) in zip(figure.subfigures(len(parts), 1, squeeze=False)[:, 0], parts, strict=True):
        part.suptitle(title)
        top, bottom = part.subfigures(2, 1)
        data = data if "site" in data.dims else data.expand_dims("site")
        chosen = np.unique(np.linspace(0, data.sizes["site"] - 1, panels).round().astype(int))
        axes = top.subplots(1, len(chosen), squeeze=False)[0]
        for ax, index in zip(axes, chosen, strict=True):
            dots = scatter(ax, data.isel(site=index))
        legend(axes[0], dots, list(COLOURS))
        _numbers(bottom.subplots(1, 3), data)
    return figure


def scatter(ax: Any, data: xr.Dataset) -> list[Any]:
    """The first two components of one site."""
    points = data["points"]
    explained = data["explained_variance"].values
    dots = [
        ax.scatter(*points.sel(modality=name).values[:, :2].T, s=7, alpha=0.6, lw=0, color=colour)
        for name, colour in COLOURS.items()
    ]
    ax.set(xlabel=f"PC 1 ({explained[0]:.0%})", ylabel=f"PC 2 ({explained[1]:.0%})", xticks=[], yticks=[])
    ax.set_title(short_names([data["site"].item()])[0])
    return dots


def _numbers(axes: Any, data: xr.Dataset) -> None:
    line(axes[0], data["centroid_cosine"])
    axes[0].set_ylabel("cosine of the two centroids")
    lines = [line(axes[1], data["principal_angle"].sel(angle=angle)) for angle in data["angle"]]
    legend(axes[1], lines, ["smallest", "second", "third"])
    axes[1].set(ylabel="principal angle (degrees)", ylim=(0, 92))
    line(axes[2], data["explained_variance"].sum("component"))
    axes[2].set(ylabel="variance in 3 components", ylim=(0, 1.02))
    for ax in axes:
        site_axis(ax.xaxis, data["site"].values, most=8)


def _interactive(parts: list[tuple[str, xr.Dataset]]) -> Any:
    import html

    import plotly.graph_objects as go

    traces = []
    owners = []
    names = short_names(np.atleast_1d(parts[0][1]["site"].values).tolist())
    for title, data in parts:
        points = data["points"] if "site" in data.dims else data["points"].expand_dims("site")
        for site, at_site in enumerate(points):
            for modality, colour in COLOURS.items():
                x, y, z = at_site.sel(modality=modality).dropna("point", how="all").values.astype("float32").T
                name = html.escape(f"{modality} {title}".strip())
                marker = {"size": 2.5, "color": colour}
                traces.append(
                    go.Scatter3d(x=x, y=y, z=z, mode="markers", name=name, marker=marker, visible=site == 0)
                )
                owners.append(site)
    steps = [
        {"label": name, "method": "restyle", "args": [{"visible": [owner == site for owner in owners]}]}
        for site, name in enumerate(names)
    ]
    scene: dict[str, Any] = {f"{axis}axis_title": f"PC {i + 1}" for i, axis in enumerate("xyz")} | {
        "aspectmode": "cube"
    }
    scene["camera"] = {
        "eye": {"x": 1.6, "y": 1.6, "z": 0.9},
        "center": {"z": -0.15},
    }  # all of the cube in view
    sliders = [{"steps": steps, "currentvalue": {"prefix": "site "}}]
    return go.Figure(traces).update_layout(
        scene=scene, sliders=sliders, height=560, margin=dict.fromkeys("lrtb", 10)
    )
