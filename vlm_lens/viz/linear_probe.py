"""A linear probe's accuracy by site, with its control."""

from __future__ import annotations

from typing import Any

import numpy as np

from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.groups import Group, Panel, draw_panels, entitle, groups
from vlm_lens.viz.sharing import Series, Shared, draw_curves


def plot(result: Drawable, canvas: Canvas, *, together: bool | None = None, label: str | None = None) -> Any:
    def draw(ax: Any, shown: list[Group]) -> None:
        colours = canvas.colours(len(shown), len(Shared.on(ax).curves) // 2)
        series = []
        styles = []
        for (name, data), colour in zip(shown, colours, strict=True):
            for field, words, dashes in (
                ("balanced_accuracy", "probe", "-"),
                ("control", "shuffled labels", ":"),
            ):
                ends = (data[f"{field}_low"], data[f"{field}_high"])
                series.append(Series(", ".join(filter(None, [name, words])), data[field], ends=ends))
                styles.append({"color": colour, "ls": dashes})
        draw_curves(ax, canvas, series, "held-out balanced accuracy (95% interval)", styles)
        for chance in np.unique([part.data["chance"].mean() for part in shown]):
            ax.axhline(chance, color="grey", lw=0.8, zorder=0)
        ax.set_ylim(0, 1.02)
        entitle(ax, shown, "The grey line is chance")

    draw_panels(canvas, groups(result, label), {"accuracy": Panel(draw)}, None, together)
    return canvas.finish()
