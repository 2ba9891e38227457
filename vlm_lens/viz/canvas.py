"""Where a plot is drawn and in which colours: the options `ax`, `cmap`, `title` and `figsize` of every plot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, to_hex

from vlm_lens.errors import InputError
from vlm_lens.viz.fonts import add_fallbacks
from vlm_lens.viz.style import DIVERGING, ROLE_COLOURS, SEQUENTIAL, Figure, plain

MOST_LISTED_COLOURS = 20  # a colour map with no more, such as "tab10", is a list to take colours from in turn


class PlotOptions(TypedDict, total=False):
    """The keywords of `Canvas`, for a `plot` method to pass on."""

    ax: Any
    cmap: str | Colormap | None
    title: str | None
    figsize: tuple[float, float] | None


class Canvas:
    """A plot asks it for `panels`, draws on them with its `scale` or `colours`, and returns its `finish()`.

    Args:
        ax: Matplotlib axes to draw on, one or several, in place of a new figure.
        cmap: The colour map of heat maps, from which curves take their colours too.
        title: In place of the plot's own heading. "" leaves that out.
        figsize: The new figure's width and height, in inches.
    """

    def __init__(
        self,
        ax: Any = None,
        cmap: str | Colormap | None = None,
        title: str | None = None,
        figsize: tuple[float, float] | None = None,
    ) -> None:
        self.given: list[Any] = [] if ax is None else list(np.ravel(np.array(ax, dtype=object)))
        if ax is not None and not (self.given and all(isinstance(one, Axes) for one in self.given)):
            raise InputError(f"ax is matplotlib axes, or a list of them, not {ax!r}.")
        if self.given and figsize is not None:
            raise InputError("Give ax or figsize, not both: the axes' figure has its size already.")
        if figsize is not None and not (np.shape(figsize) == (2,) and min(figsize) > 0):
            raise InputError(f"figsize is a width and a height in inches, such as (6, 4), not {figsize!r}.")
        if not (cmap is None or isinstance(cmap, Colormap) or (isinstance(cmap, str) and cmap in colormaps)):
            raise InputError(f"cmap is a matplotlib colour map or its name, such as 'magma', not {cmap!r}.")
        self.cmap = None if cmap is None else colormaps.get_cmap(cmap)
        self.title = title
        self.figsize = figsize
        self.figure: Any = self.given[0].figure.figure if self.given else None  # past any subfigure
        self._used: list[Any] = []
        self._bars: dict[tuple[Any, ...], tuple[Any, list[Any], dict[str, Any]]] = {}

    def most(self, count: int) -> int:
        """How many of `count` optional panels to draw: all, or as many as the user gave axes for."""
        return min(count, len(self.given)) if self.given else count

    def new_figure(self, width: float, height: float) -> Any:
        """For a plot that lays its panels out itself, where the user gave no axes."""
        self.figure = Figure(figsize=self.figsize or (width, height), layout="constrained")
        return self.figure

    def panels(
        self,
        count: int = 1,
        columns: int | None = None,
        width: float = 5.2,
        height: float = 3.8,
        **options: Any,
    ) -> list[Any]:
        """`count` axes: the user's, or a new grid of panels of this size. `options` go to `Figure.subplots`."""
        if self.given and count > len(self.given):
            raise InputError(
                f"This plot has {count} panels, and ax has {len(self.given)}. Give it a list of {count} axes, "
                "or choose a part to draw, as with .sel(...)."
            )
        if self.given:
            self._used = self.given[:count]
            return self._used
        columns = min(columns or count, count)
        rows = -(-count // columns)
        axes = self.new_figure(width * columns, height * rows).subplots(
            rows, columns, squeeze=False, **options
        )
        for spare in axes.flat[count:]:
            spare.remove()
        self._used = list(axes.flat[:count])
        return self._used

    def scale(
        self,
        values: Any,
        signed: bool | None = None,
        vmin: float | None = None,
        vmax: float | None = None,
        sequential: str = SEQUENTIAL,
    ) -> dict[str, Any]:
        """`cmap`, `vmin` and `vmax` for these values. Signed ones get a diverging map centred on zero.

        By default values are `signed` if they lie on both sides of zero, and `vmin` doesn't cut that off.
        """
        numbers = np.asarray(values, dtype=float)
        numbers = numbers[np.isfinite(numbers)]
        low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 1.0)
        low = low if vmin is None else vmin
        high = high if vmax is None else vmax
        if not (low < 0 < high if signed is None else signed):
            return {"cmap": self.cmap or colormaps[sequential], "vmin": low, "vmax": high}
        limits = [limit for limit in (vmin, vmax) if limit] or [low, high]
        reach = max(map(abs, limits)) or 1.0
        return {
            "cmap": self.cmap or colormaps[DIVERGING],
            "vmin": -reach if vmin is None else vmin,
            "vmax": reach if vmax is None else vmax,
        }

    def colours(self, count: int, start: int = 0) -> list[str]:
        """For `count` curves, on axes that have `start` already."""
        if self.cmap is None:
            return [f"C{start + i}" for i in range(count)]
        if self.cmap.N <= MOST_LISTED_COLOURS:
            return [to_hex(self.cmap((start + i) % self.cmap.N)) for i in range(count)]
        # Short of the ends, which are often white. Later runs go on in steps that never repeat.
        places = np.linspace(0.2, 0.85, count) if count > 1 else np.array([0.8])
        return [to_hex(colour) for colour in self.cmap(0.2 + (places - 0.2 + 0.27 * start) % 0.7)]

    def role_colours(self, names: Sequence[str]) -> list[str]:
        """A role has one colour in every plot, unless the user gave `cmap`. Other names get other colours."""
        if self.cmap is not None:
            return self.colours(len(names))
        spare = ("#56b4e9", "#9467bd", "#8c564b", "#bcbd22", "#e69f00", "#f781bf")
        others = [name for name in names if name not in ROLE_COLOURS]
        return [ROLE_COLOURS.get(name) or spare[others.index(name) % len(spare)] for name in names]

    def colourbar(self, drawn: Any, ax: Any, label: str, **options: Any) -> None:
        """Gives `ax` a colour bar in the end. Panels with the same label and limits share one."""
        self._bars.setdefault((label, *drawn.get_clim()), (drawn, [], options))[1].append(ax)

    def finish(self, heading: str = "") -> Any:
        """The figure, under its title. `heading` is the plot's own, made `plain`, for a figure that is ours."""
        for (label, *_), (drawn, axes, options) in self._bars.items():
            bar = axes[0].figure.colorbar(
                drawn, ax=axes if len(axes) > 1 else axes[0], label=label, **options
            )
            add_fallbacks(bar.ax)
        title = None if self.title is None else "\n".join(map(plain, str(self.title).split("\n")))
        if title is not None and (self.given or len(self._used) == 1):
            self._used[0].set_title(title)
        elif not self.given and (text := heading if title is None else title):
            self.figure.suptitle(text, fontsize="medium" if title is None else "large")
        for ax in self.given:
            add_fallbacks(ax)
        return self.figure
