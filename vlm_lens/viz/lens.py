"""Words, or one word's probability, drawn on the photos."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Bbox

from vlm_lens.errors import InputError
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.fonts import add_fallbacks, fallbacks
from vlm_lens.viz.lens_views import ShownPhoto, transport_caption, views
from vlm_lens.viz.overlay import HEAT, draw
from vlm_lens.viz.style import plain, short_names

COLUMNS = 3
MOST_VIEWS = 4
MOST_SITES = 9
FONT_SIZES = (6.0, 9.0)
LONGEST_WORD = 14


def plot(
    result: Drawable,
    canvas: Canvas,
    *,
    sites: str | Sequence[str] | None = None,
    word: str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Any:
    """A panel for each view and site: by default the first few views, and sites spread over the depth.

    `word` draws a heat map of a word given to `Lens(words=...)`. `result.sel(sample=...)` picks other photos.
    """
    if not (every := views(result)):
        if word is not None:
            raise InputError("A heat map needs placed tokens and a photo, which only the first samples keep.")
        return _listing(result, canvas, sites)
    names = list(every[0].data["site"].to_numpy())
    short = dict(zip(names, short_names(names), strict=True))
    asked = 1 if sites is None else len(choose_sites(names, sites, 1))
    shown = every[: max(canvas.most(MOST_VIEWS * asked) // asked, 1)]
    room = canvas.most(MOST_SITES if len(shown) == 1 else COLUMNS * len(shown)) // len(shown)
    chosen = choose_sites(names, sites, room)
    cells = [(view, site) for view in shown for site in chosen]
    columns = min(len(chosen), COLUMNS) if len(chosen) > 1 else min(len(shown), COLUMNS)
    shapes = [np.clip(view.photo["height"] / view.photo["width"], 0.3, 1.5) for view, _ in cells]
    rows = [max(shapes[start : start + columns]) for start in range(0, len(cells), columns)]
    height = 0.6 + sum(0.9 + 5.0 * shape for shape in rows)  # inches, with room for titles and labels
    axes = canvas.panels(len(cells), columns, 5.6, height / len(rows), height_ratios=rows)
    heat = [None if word is None else _log_probability(view, site, word) for view, site in cells]
    scale = (
        {} if word is None else _scale(canvas, np.concatenate([x for x in heat if x is not None]), vmin, vmax)
    )
    for ax, (view, site), values in zip(axes, cells, heat, strict=True):
        drawn = draw(ax, view.photo, view.boxes, values, hatched=view.hatched, **scale)
        ax.set_title(plain(f"{view.title[-44:]} at {short[site]}"), fontsize="medium")
        if word is not None:
            canvas.colourbar(drawn, ax, plain(f"log10 probability of {word!r}"), shrink=0.7, extend="min")
    part = f"; the first {len(shown)} of {len(every)} views" if len(every) > len(shown) else ""
    key = "V: vision block, proj: projector, L: language layer"
    figure = canvas.finish(plain(transport_caption(result) + part) + "\n" + key)
    if word is None:
        figure.draw_without_rendering()  # the words' sizes depend on the panels'
        if not canvas.given:
            figure.set_layout_engine("none")
        for ax, (view, site) in zip(axes, cells, strict=True):
            _write_words(ax, view, site)
            add_fallbacks(ax)
    return figure


def _listing(result: Drawable, canvas: Canvas, sites: str | Sequence[str] | None) -> Any:
    """Each site's commonest first words, where there is no photo to write them on."""
    table = result.to_pandas()
    table = table[table["rank"] == table["rank"].min()]
    names = choose_sites(list(table["site"].unique()), sites, len(table))
    (ax,) = canvas.panels(1, 1, 10, 0.8 + 0.25 * len(names))
    for row, (site, short) in enumerate(zip(names, short_names(names), strict=True)):
        counts = table[table["site"] == site]["word"].value_counts().head(6)
        words = ", ".join(f"“{word[:LONGEST_WORD]}” {count}" for word, count in counts.items())
        ax.text(0, 1 - (row + 0.5) / len(names), plain(f"{short}: {words}"), va="center", size="small")
    ax.set_axis_off()
    return canvas.finish(plain(f"Commonest first words, with counts: {transport_caption(result)}"))


def choose_sites(names: list[str], sites: str | Sequence[str] | None, most: int) -> list[str]:
    """The `sites` that the user asked for, or else up to `most` that are spread over the depth."""
    if sites is None:
        return (
            names if len(names) <= most else [names[int((i + 0.5) * len(names) / most)] for i in range(most)]
        )
    chosen = [sites] if isinstance(sites, str) else list(sites)
    if not chosen or not set(chosen) <= set(names):
        raise InputError(f"This result can't draw {sites!r}. It has {', '.join(names)}.")
    return chosen


def _log_probability(view: ShownPhoto, site: str, word: str) -> np.ndarray:
    if "chosen" not in view.data.dims or word not in view.data["chosen"]:
        raise InputError(f"This result didn't follow {word!r}. Run Lens(words=[{word!r}]).")
    probability = view.data["chosen_probability"].sel(site=site, chosen=word).to_numpy()
    return np.asarray(np.log10(probability.clip(min=1e-30)))


def _scale(canvas: Canvas, values: np.ndarray, vmin: float | None, vmax: float | None) -> dict[str, Any]:
    """From the lower quartile up, since most patches are far from any one word."""
    lowest = float(np.nanquantile(values, 0.25)) if vmin is None else vmin
    return canvas.scale(values, signed=False, vmin=lowest, vmax=vmax, sequential=HEAT)


def _write_words(ax: Any, view: ShownPhoto, site: str) -> None:
    """Likeliest first. On a grid too fine for all, a word is left out rather than drawn over another."""
    best = view.data.sel(site=site).isel(rank=0)
    probability = best["probability"].to_numpy()
    words = best["word"].to_numpy()
    boxes = view.boxes
    corners = ax.transData.transform(boxes.reshape(-1, 2)).reshape(-1, 2, 2) * 72 / ax.figure.dpi
    frame = ax.bbox.get_points() * 72 / ax.figure.dpi
    taken = list[Bbox]()
    for patch in np.argsort(-probability)[: np.isfinite(probability).sum()]:
        width = abs(corners[patch, 1, 0] - corners[patch, 0, 0])
        centre = corners[patch].mean(0)
        text, size = _fitted(words[patch].strip() or "␣", width - 4)
        half = np.array([_width(text) * size + 1.5, 1.25 * size]) / 2
        centre = centre.clip(frame[0] + half, frame[1] - half)
        box = Bbox([centre - half, centre + half])
        if box.count_overlaps(taken):
            continue
        taken.append(box)
        x, y = ax.transData.inverted().transform(centre * ax.figure.dpi / 72)
        backing = {"facecolor": "black", "alpha": 0.6, "lw": 0, "pad": 0.6}
        ax.text(x, y, plain(text), ha="center", va="center", color="white", fontsize=size, bbox=backing)


def _fitted(word: str, room: float) -> tuple[str, float]:
    """The word and its size in points. It is cut to its patch only where patches can hold ordinary words."""
    smallest, largest = FONT_SIZES
    limit = room if room >= 5 * smallest else 8 * smallest
    text = word
    length = min(len(word), LONGEST_WORD + 1)
    while length > 1 and (len(text) > LONGEST_WORD or _width(text) * smallest > limit):
        length -= 1
        text = word[:length] + "…"
    return text, float(np.clip(room / max(_width(text), 1e-3), smallest, largest))


def _width(text: str) -> float:
    """In points, at a font size of 1."""
    drawn = plain(text).replace(r"\$", "$")
    font = FontProperties(family=[*FontProperties().get_family(), *fallbacks(drawn)], size=10)
    return float(text_to_path.get_text_width_height_descent(drawn, font, False)[0]) / 10
