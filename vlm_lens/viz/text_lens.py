"""The text lens: the table of layers by positions, and chosen words' rank and probability across depth."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from vlm_lens.errors import InputError
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable, one_sample
from vlm_lens.viz.lens import choose_sites
from vlm_lens.viz.sharing import Series, draw_curves
from vlm_lens.viz.style import plain, shortened, site_axis

MOST_POSITIONS = 12
MOST_SITES = 32
LONGEST_WORD = 11
COLUMN_INCHES = 0.72
ROW_INCHES = 0.19
PANELS = ("table", "rank", "probability")
TOP = ("probability", "token_id", "word")
CHOSEN = ("chosen_probability", "chosen_rank")
ALONG = {  # the arrays that the plot reads along each axis
    "site": (*TOP, *CHOSEN),
    "position": (*TOP, *CHOSEN, "index", "token", "next_id"),
    "rank": TOP,
    "chosen": CHOSEN,
}


def plot(
    result: Drawable,
    canvas: Canvas,
    *,
    sample: int | str = 0,
    show: str | Sequence[str] | None = None,
    sites: str | Sequence[str] | None = None,
    positions: slice | Sequence[int] = slice(-MOST_POSITIONS, None),
    position: int | None = None,
    label: str | None = None,
) -> Any:
    """One sample's table at some `sites` and `positions`, and its chosen words' curves at one `position`.

    Positions count along the sample's own, so -1 is its last. The curves are by default at the prompt's last.
    """
    data = _whole(one_sample(result.dataset, sample))
    names = _panel_names(show, canvas, "chosen" in data.dims)
    rows = choose_sites(data["site"].to_numpy().tolist(), sites, MOST_SITES)
    table = data.sel(site=rows).isel(position=_places(data, positions), rank=0)
    at = data.isel(position=_places(data, [_prompts_last(data) if position is None else position])[0])
    drawers = {
        "table": partial(_table, canvas=canvas, data=table),
        **{name: partial(_curves, canvas=canvas, data=at, field=name, run=label) for name in PANELS[1:]},
    }
    for ax, name in zip(_axes(canvas, names, table), names, strict=True):
        drawers[name](ax)
    method = result.meta["transport"]["method"]
    lens = "logit lens" if method == "identity" else f"{method} lens"
    whose = f" of {shortened(data['sample'].item(), 60)}" * (result.meta["samples"] > 1)
    return canvas.finish(plain(f"The {lens}{whose}"))


def _whole(data: xr.Dataset) -> xr.Dataset:
    """With the axes that `sel` took away, and without the positions that only pad this sample."""
    for dim, names in ALONG.items():
        if dim in data.coords and dim not in data.dims:
            arrays = {
                name: ((dim, *data[name].dims), data[name].to_numpy()[None]) for name in names if name in data
            }
            data = data.drop_vars([dim, *arrays]).assign(arrays).assign_coords({dim: [data[dim].item()]})
    return data.isel(position=np.flatnonzero(data["index"] >= 0))


def _panel_names(show: str | Sequence[str] | None, canvas: Canvas, has_words: bool) -> list[str]:
    if show is None:
        return list(PANELS[: canvas.most(len(PANELS) if has_words else 1)])
    names = [show] if isinstance(show, str) else list(show)
    if not names or not set(names) <= set(PANELS):
        raise InputError(f"This plot can't show {names!r}. Its panels are {', '.join(map(repr, PANELS))}.")
    if not has_words and set(names) != {"table"}:
        raise InputError("This result followed no words, so it has no curves. Run TextLens(words=[...]).")
    return names


def _axes(canvas: Canvas, names: list[str], table: xr.Dataset) -> list[Any]:
    width = 2 + COLUMN_INCHES * max(table.sizes["position"], 3)
    height = 1.8 + ROW_INCHES * table.sizes["site"]
    if "table" not in names:
        return canvas.panels(len(names))
    if canvas.given or names != list(PANELS):
        return canvas.panels(len(names), None, width, max(height, 3 * (len(names) > 1)))
    figure = canvas.new_figure(width + 4.2, max(height, 5.5))
    axes = figure.subplot_mosaic([["table", name] for name in PANELS[1:]], width_ratios=[width - 1.4, 3.6])
    return [axes[name] for name in names]


def _places(data: xr.Dataset, positions: slice | Sequence[int]) -> np.ndarray:
    count = data.sizes["position"]
    try:
        places = np.arange(count)[positions if isinstance(positions, slice) else np.atleast_1d(positions)]
    except IndexError:
        places = np.arange(0)
    if not len(places):
        raise InputError(f"This sample has positions 0 to {count - 1}, so it can't draw {positions!r}.")
    return places


def _prompts_last(data: xr.Dataset) -> int:
    """Or, where that wasn't read, the last that was."""
    found = np.flatnonzero(data["index"] == data["last"])
    return int(found[0]) if len(found) else -1


def _visible(token: Any) -> str:
    return shortened(str(token).strip() or "␣", LONGEST_WORD)


def _table(ax: Any, canvas: Canvas, data: xr.Dataset) -> None:
    probability = data["probability"].transpose("site", "position").to_numpy()
    scale = canvas.scale([], signed=False, vmin=0, vmax=1, sequential="Blues")
    image = ax.imshow(probability, origin="lower", aspect="auto", interpolation="nearest", **scale)
    canvas.colourbar(image, ax, "probability of the likeliest next token", aspect=40, pad=0.015)
    is_dark = image.to_rgba(probability)[..., :3] @ [0.3, 0.59, 0.11] < 0.5
    is_next = (data["token_id"] == data["next_id"]).transpose("site", "position").to_numpy()
    words = data["word"].transpose("site", "position").to_numpy()
    # The layout isn't final yet, and tends to give the axes a little more room than they have now.
    width, height = ax.bbox.size * 72 / ax.figure.dpi / probability.shape[::-1]
    size = float(np.clip(min(0.75 * height, width / 5.5), 3, 8))
    for (row, column), word in np.ndenumerate(words):
        colour = "white" if is_dark[row, column] else "black"
        weight = "bold" if is_next[row, column] else "normal"
        text = ax.text(column, row, plain(_visible(word)), ha="center", va="center", color=colour, size=size)
        text.set(weight=weight, in_layout=False)
    tokens = [plain(_visible(token)) for token in data["token"].to_numpy()]
    ax.set_xticks(range(len(tokens)), tokens, rotation=40, ha="right", rotation_mode="anchor")
    site_axis(ax.yaxis, data["site"].to_numpy(), most=16)
    ax.set_xlabel("token at the position" + " (in bold: the token that does follow)" * bool(is_next.any()))


def _curves(ax: Any, canvas: Canvas, data: xr.Dataset, field: str, run: str | None) -> None:
    values = data[f"chosen_{field}"].transpose("chosen", "site")
    values = values + 1 if field == "rank" else values
    words = [", ".join(filter(None, [run, str(word)])) for word in data["chosen"].to_numpy()]
    styles = [{"color": colour} for colour in canvas.colours(len(words), len(ax.lines))]
    name = "rank + 1 (1 is the likeliest)" if field == "rank" else "probability"
    draw_curves(ax, canvas, list(map(Series, words, values)), name, styles)
    if field == "rank":
        ax.set_yscale("log")
        ax.yaxis.set(
            inverted=True, major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter()
        )
    alone = f"“{words[0]}” " if len(ax.lines) == 1 else ""
    ax.set_title(plain(f"{alone}after “{_visible(data['token'].item())}”"), fontsize="medium")
