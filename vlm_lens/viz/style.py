"""What all plots share: a figure that Jupyter shows, safe text, and sites as an axis."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure as PlainFigure

PREFIXES = {"blocks": "L", "vision_encoder": "V", "vision_projector": "proj"}
MEANINGS = {"L": "L: language layer", "V": "V: vision block", "p": "proj: projector"}


class Figure(PlainFigure):
    """Kept out of pyplot, which would show it twice in Jupyter and never free it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    def data_uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self._repr_png_()).decode()


def panels(
    rows: int, columns: int, width: float = 5.2, height: float = 3.8, **options: Any
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def plain(text: Any) -> str:
    """Text that matplotlib draws as it is: no maths, and escapes for what its font can't draw."""
    shown = (
        c if ord(c) in _glyphs() and c.isprintable() else c.encode("unicode_escape").decode()
        for c in str(text)
    )
    return "".join(shown).replace("$", r"\$")


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def short_names(sites: Iterable[Any]) -> list[str]:
    """V11, proj, L7; with the hook's name too where that alone tells sites apart."""
    names = [str(site) for site in sites]
    short = []
    for name in names:
        layer = re.search(r"\.(\d+)\.", name)
        short.append(PREFIXES.get(name.split(".")[0], name) + (layer[1] if layer else ""))
    if len(set(short)) == len(short):
        return short
    hooks = [name.replace("cross_attn.hook_", "hook_cross_").rpartition("hook_")[2] for name in names]
    return [f"{start} {hook}" for start, hook in zip(short, hooks, strict=True)]


def site_axis(axis: Any, sites: Iterable[Any], most: int = 11) -> None:
    """Labels `ax.xaxis` or `ax.yaxis`, on which the sites stand at 0, 1, 2 and so on."""
    names = short_names(sites)
    ticks = np.arange(0, len(names), -(-len(names) // most))
    slanted = axis.axis_name == "x" and max(map(len, names)) > 5
    axis.set_ticks(
        ticks, [plain(names[i]) for i in ticks], **({"rotation": 45, "ha": "right"} if slanted else {})
    )
    meanings = dict.fromkeys(MEANINGS[name[0]] for name in names if name[0] in MEANINGS)
    axis.set_label_text(f"site ({', '.join(meanings)})" if 0 < len(meanings) < 3 else "site")


def line(ax: Any, mean: Any, error: Any = None, **options: Any) -> Any:
    """A curve over 0, 1, 2 and so on, with a band of one standard error."""
    x = np.arange(len(mean))
    mean = np.asarray(mean)
    (drawn,) = ax.plot(x, mean, **{"marker": "o", "markersize": 3, **options})
    if error is not None:
        ax.fill_between(
            x, mean - np.asarray(error), mean + np.asarray(error), color=drawn.get_color(), alpha=0.2, lw=0
        )
    ax.grid(alpha=0.25)
    return drawn


def legend(ax: Any, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    ax.legend(handles, [plain(label) for label in labels], fontsize="small", frameon=False, **options)
