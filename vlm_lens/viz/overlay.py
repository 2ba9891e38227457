"""Tokens drawn over the photo that they came from, in its own pixels, with what no token covers hatched."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.patches import Patch

from vlm_lens.data.photos import load_photo
from vlm_lens.data.previews import open_preview
from vlm_lens.errors import InputError
from vlm_lens.viz.style import Figure, panels, plain

UNSEEN: dict[str, Any] = {"facecolor": (0.2, 0.2, 0.2, 0.6), "edgecolor": "white", "hatch": "///", "lw": 0}
MOST_COLUMNS = 4


def overlay(
    batch: Any, site: str, values: Any = None, *, sample: int = 0, label: str = "", **options: Any
) -> Figure:
    """A panel for each photo, thumbnail and video frame of one sample, on one colour scale.

    `values` has a number for each row of `batch.boxes(site)[sample]`; without it the boxes are outlined.
    `label` names the colour bar, and `options` are those of `draw`.
    """
    patches = batch.patches(site)[sample]
    item = batch.prepared[sample]
    placed = patches.placed.numpy()
    words = options.pop("words", None)
    if not placed.any():
        raise InputError(f"The tokens at {site} have no place in a photo, so they can't be drawn over one.")
    if values is not None:
        values = _one_each(_array(values), len(patches), "values")
        shown = values[placed & np.isfinite(values)]
        options = ({"vmin": shown.min(), "vmax": shown.max()} if len(shown) else {}) | options
    if words is not None:
        words = _one_each(np.array(words, dtype=object), len(patches), "words")
    keys = np.stack([patches.image, patches.frame, patches.overview], -1)
    views = np.unique(keys[placed], axis=0)
    columns = min(len(views), MOST_COLUMNS)
    (width, height) = item.tokens.sizes[0]
    figure, axes = panels(-(-len(views) // columns), columns, 4.4, 1.1 + 3.6 * min(height / width, 1.5))
    figure.set_layout_engine("compressed")
    for ax, (image, frame, overview) in zip(axes.flat, views, strict=False):
        mine = (keys == (image, frame, overview)).all(-1)
        chosen = [None if given is None else given[mine] for given in (values, words)]
        photo = item.photos[image] if frame < 0 else item.videos[image].frames[frame]
        alone = (views[:, :2] == (image, frame)).all(-1).sum() == 1  # a thumbnail may see what its tiles miss
        style: dict[str, Any] = {"words": chosen[1], "hatched": "never seen" if alone else "not in this view"}
        drawn = draw(ax, photo, patches.boxes[mine], chosen[0], **style | options)
        title = f"image {image}" if frame < 0 else f"video {image}, frame {frame}"
        ax.set_title(title + ", thumbnail" * int(overview), fontsize="medium")
    for ax in axes.flat[len(views) :]:
        ax.remove()
    if values is not None:
        figure.colorbar(drawn, ax=list(axes.flat[: len(views)]), label=plain(label), shrink=0.8)
    figure.suptitle(plain(site), fontsize="medium")
    return figure


def draw(
    ax: Any,
    photo: Any,
    boxes: Any,
    values: Any = None,
    *,
    words: Sequence[Any] | np.ndarray | None = None,
    cmap: str = "inferno",
    vmin: float | None = None,
    vmax: float | None = None,
    alpha: float = 0.6,
    fontsize: float = 6,
    hatched: str = "never seen",
) -> PolyCollection:
    """One photo (or a result's preview of it) on `ax`. Returns what a colour bar needs.

    Boxes without a place are passed over, and NaN values left clear. Small boxes are drawn over large ones.
    """
    is_preview = isinstance(photo, dict) and "uri" in photo
    picture = open_preview(photo) if is_preview else load_photo(photo)
    width, height = (photo["width"], photo["height"]) if is_preview else picture.size
    picture.thumbnail((1600, 1600))
    if values is not None:  # or the photo's own colours would pass for values
        picture = picture.convert("L").convert("RGB")
    ax.imshow(picture, extent=(0, width, height, 0))
    boxes = _array(boxes).reshape(-1, 4)
    placed = np.flatnonzero(~np.isnan(boxes).any(-1))
    order = placed[np.argsort(-(boxes[placed, 2:] - boxes[placed, :2]).prod(-1), kind="stable")]
    if values is None:
        drawn = PolyCollection(_corners(boxes[order]), facecolor="none", edgecolor="white", lw=0.5, alpha=0.7)
    else:
        numbers = _one_each(_array(values), len(boxes), "values")[order]
        drawn = PolyCollection(
            _corners(boxes[order]), cmap=cmap, norm=Normalize(vmin, vmax), alpha=alpha, lw=0
        )
        drawn.set_array(np.ma.masked_invalid(numbers))
    ax.add_collection(drawn)
    if words is not None:
        backing = {"facecolor": "black", "alpha": 0.5, "lw": 0, "pad": 0.6}
        style = {"ha": "center", "va": "center", "color": "white", "fontsize": fontsize, "bbox": backing}
        for box, word in zip(
            boxes, _one_each(np.array(words, dtype=object), len(boxes), "words"), strict=True
        ):
            if word and not np.isnan(box).any():
                ax.text(*(box[:2] + box[2:]) / 2, plain(word), clip_on=True, **style)
    if len(gaps := unseen(boxes, (width, height))):
        ax.add_collection(PolyCollection(_corners(gaps), **UNSEEN))
        ax.legend([Patch(**UNSEEN)], [hatched], fontsize="x-small", loc="lower right")
    ax.set(xlim=(0, width), ylim=(height, 0), xlabel="x (pixels)", ylabel="y (pixels)")
    ax.tick_params(labelsize="small")
    return drawn


def unseen(boxes: Any, size: tuple[int, int]) -> Float[np.ndarray, "gap 4"]:
    """Rectangles, x0, y0, x1, y1, that make up what no box covers of a photo of `size` (width, height)."""
    boxes = _array(boxes).reshape(-1, 4)
    boxes = (
        boxes[~np.isnan(boxes).any(-1)].clip(0, (*size, *size)).round(2)
    )  # so that rounding leaves no seams
    x, y = (np.unique([0, size[axis], *boxes[:, axis::2].ravel()]) for axis in (0, 1))
    covered = np.zeros((len(y) - 1, len(x) - 1), dtype=bool)
    for (left, right), (top, bottom) in zip(
        x.searchsorted(boxes[:, ::2]), y.searchsorted(boxes[:, 1::2]), strict=True
    ):
        covered[top:bottom, left:right] = True
    bands = np.flatnonzero(np.r_[True, (covered[1:] != covered[:-1]).any(-1), True])
    gaps = []
    for top, bottom in pairwise(bands):
        edges = np.flatnonzero(np.diff(np.r_[False, ~covered[top], False]))
        gaps += [(x[left], y[top], x[right], y[bottom]) for left, right in edges.reshape(-1, 2)]
    found = np.array(gaps, dtype=float).reshape(-1, 4)
    return found[(found[:, 2:] - found[:, :2] > 0.015).all(-1)]  # type: ignore[no-any-return]


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, dtype=float)


def _one_each(values: np.ndarray, count: int, name: str) -> np.ndarray:
    if values.shape != (count,):
        raise InputError(f"Give `{name}` one entry for each of the {count} tokens, not shape {values.shape}.")
    return values


def _corners(boxes: Float[np.ndarray, "box 4"]) -> Any:
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
