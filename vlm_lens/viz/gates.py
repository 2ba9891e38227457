"""The gates probe's plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from vlm_lens.viz.plots import groups
from vlm_lens.viz.style import Figure, legend, line, panels, site_axis

if TYPE_CHECKING:
    from vlm_lens.results.result import Result

FIELDS = {"gate": "gate", "relative_norm": "update's norm / stream's norm"}


def plot(result: Result) -> Figure:
    parts = groups(result)
    figure, axes = panels(len(parts), len(FIELDS))
    for row, (title, data) in zip(axes, parts, strict=True):
        sites = [str(site) for site in data["site"].to_numpy()]
        blocks = list(dict.fromkeys(site.rpartition(".")[0] + "." for site in sites))
        for ax, (field, label) in zip(row, FIELDS.items(), strict=True):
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
