"""A sweep's effects: as curves over sites, as a map of sites by heads, or patch by patch on the photo."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from vlm_lens.data.previews import frame_of
from vlm_lens.errors import InputError
from vlm_lens.viz.averages import Average, average
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable, one_sample
from vlm_lens.viz.overlay import draw, photo_panels
from vlm_lens.viz.sharing import Series, Shared, draw_curves, draw_maps
from vlm_lens.viz.style import plain, short_names

MOST_SITES = 8
MOST_PANELS = 16
COLUMNS = 4


def plot(
    result: Drawable,
    canvas: Canvas,
    *,
    sample: int | str = 0,
    sites: Sequence[str] | None = None,
    label: str | None = None,
) -> Any:
    """By patch, one `sample` (a number or an id) at some `sites`. Otherwise the mean over samples."""
    if "patch" in result.data.dims:
        _on_photo(result, canvas, sample, sites)
    elif {"site", "head"} <= set(result.data.dims):
        _head_maps(result, canvas)
    else:
        _curves(result, canvas, label)
    edits = list(result.meta["settings"]["edits"].values())
    method = result.meta["settings"]["method"]
    name = edits[0].removeprefix("Edit(").rpartition(" at ")[0] if len(edits) == 1 else ""
    lines = textwrap.wrap(
        re.sub(r", [0-9a-f]{16}\b", "", name), int(11 * canvas.figure.get_figwidth()), max_lines=2
    )
    shown = one_sample(result.dataset, sample) if "patch" in result.data.dims else result.dataset
    baseline = shown["baseline"].to_numpy()
    own = result.meta["settings"]["objective"]
    level = f"{baseline.mean():.3g}" if own else f"p = {np.exp(baseline).mean():.2g}"
    window = result.meta["settings"].get("window", 1)
    spanned = f" of windows of {window} layers" * (window > 1)
    lines.append(f"{method} effects{spanned}; unedited{', on average,' * (baseline.size > 1)} {level}")
    return canvas.finish("\n".join(map(plain, lines)))


def _label(result: Drawable) -> str:
    if objective := result.meta["settings"]["objective"]:
        return plain(f"change in {objective}")
    answers = set(result.meta["answers"])
    answer = repr(answers.pop()[:24]) if len(answers) == 1 and None not in answers else "answer"
    return plain(f"change in log p({answer})")


def _by_edit(result: Drawable) -> tuple[Average, list[str]]:
    """The mean over samples, with an axis of edits, and their names."""
    effect = result.data if "sample" in result.data.dims else result.data.expand_dims("sample")
    effect = effect if "edit" in effect.dims else effect.expand_dims("edit")
    names = [str(name) for name in effect["edit"].to_numpy()] if "edit" in effect.coords else [""]
    return average(effect), names


def _head_maps(result: Drawable, canvas: Canvas) -> None:
    """One panel an edit, on one scale."""
    found, names = _by_edit(result)
    mean = found.mean.transpose("edit", "site", "head")
    label = _label(result) + (f",\nmean of {_span(found.samples)}" if found.samples.max() > 1 else "")
    scale = canvas.scale(mean, signed=True)
    for number, ax in enumerate(canvas.panels(len(names), 2, 6.4, 3.6)):
        draw_maps(ax, canvas, [Series("", mean.isel(edit=number))], label, scale)
        ax.set_facecolor("lightgrey")  # where a site has fewer heads, or this edit doesn't act
        ax.set_title(plain(names[number]), fontsize="medium")


def _curves(result: Drawable, canvas: Canvas, run: str | None) -> None:
    found, names = _by_edit(result)
    (ax,) = canvas.panels(1, 1, 6.4, 4)
    label = _label(result) + _describe_mean(found)
    if {"site", "head"} & set(result.data.dims):
        series = [
            Series(", ".join(filter(None, [run, name])), found.mean.isel(edit=i), found.error.isel(edit=i))
            for i, name in enumerate(names)
        ]
        draw_curves(
            ax,
            canvas,
            series,
            label,
            [{"color": c} for c in canvas.colours(len(names), len(Shared.on(ax).curves))],
        )
        ax.axhline(0, color="grey", lw=0.8)
        ax.set_ylabel(label)
    else:
        ax.barh(range(len(names)), found.mean, xerr=found.error.fillna(0), color=canvas.colours(1)[0])
        ax.set_yticks(range(len(names)), [plain(name[:40]) for name in names])
        ax.axvline(0, color="grey", lw=0.8)
        ax.set_xlabel(label)
        ax.yaxis.set_inverted(True)


def _describe_mean(found: Average) -> str:
    if found.samples.max() < 2:
        return ""
    if (found.photos == found.samples).all():
        return f", mean ± s.e. of {_span(found.samples)}"
    if found.photos.max() < 2:
        return f",\nmean of {_span(found.samples)} samples of one photo"
    return f",\nmean of {_span(found.samples)} samples ± s.e. of {_span(found.photos)} photos"


def _span(counts: xr.DataArray) -> str:
    fewest = int(counts.where(counts > 0).min())
    most = int(counts.max())
    return f"{fewest} to {most}" if fewest < most else str(most)


def _on_photo(result: Drawable, canvas: Canvas, sample: int | str, sites: Sequence[str] | None) -> None:
    data = one_sample(result.dataset, sample)
    photos = result.photos.get(str(data["sample"].item()), [])
    boxes = data["boxes"].to_numpy()
    keys = np.stack([data[n] for n in ("image", "frame", "overview")], -1)
    placed = ~np.isnan(boxes).any(-1)
    views: list[Any] = [tuple(view) for view in np.unique(keys[placed], axis=0)] if photos else []
    cuts = _cuts(
        data["effect"],
        sites,
        max(canvas.most(MOST_PANELS) // max(len(views), 1), 1) if canvas.given else MOST_SITES,
    )
    shown = list(product(cuts, views or [None]))[: canvas.most(MOST_PANELS)]
    scale = canvas.scale([effect for (_, effect), _ in shown], signed=True)
    reach = scale["vmax"]
    shape = min(photos[0]["height"] / photos[0]["width"], 1.5) if views else 0.6
    axes = photo_panels(canvas, len(shown), COLUMNS, 5.6 if len(shown) == 1 else 3.4, shape)
    for ax, ((title, effect), view) in zip(axes, shown, strict=True):
        if view is None:  # the tokens have no place, or the photo wasn't kept
            ax.bar(range(len(effect)), effect, color=canvas.colours(1)[0])
            ax.set(xlabel="patch", ylabel=_label(result), ylim=(-1.05 * reach, 1.05 * reach))
        else:
            mine = (keys == view).all(-1)
            own = frame_of(photos[view[0]], view[1])
            drawn = draw(
                ax, own or photos[view[0]], boxes[mine], effect[mine], hatched="not in this view", **scale
            )
            canvas.colourbar(drawn, ax, _label(result), shrink=0.85)
            title = ", ".join(
                filter(None, [title, _view_name(view, own is not None) if len(views) > 1 else ""])
            )
        ax.set_title(plain(title), fontsize="medium")
        if len(shown) > 1 and view is not None:
            ax.set(xlabel="", ylabel="", xticks=[], yticks=[])


def _cuts(effect: xr.DataArray, sites: Sequence[str] | None, most: int) -> list[tuple[str, np.ndarray]]:
    """Each edit's patches at each site that is shown, with a title."""
    at: dict[str, Any] = {"": {}}
    if "site" in effect.dims:
        every = effect["site"].to_numpy().tolist()
        spread = np.unique(np.linspace(0, len(every) - 1, most).round().astype(int))
        chosen = [every[i] for i in spread] if sites is None else [sites] if isinstance(sites, str) else sites
        if unknown := [site for site in chosen if site not in every]:
            raise InputError(f"This sweep has no site {unknown[0]!r}. Its first is {every[0]!r}.")
        at = {name: {"site": site} for name, site in zip(short_names(chosen), chosen, strict=True)}
    edits = {str(e): {"edit": e} for e in effect["edit"].to_numpy()} if "edit" in effect.dims else {"": {}}
    return [
        (f"{edit} {site}".strip(), effect.sel({**edits[edit], **at[site]}).to_numpy())
        for edit, site in product(edits, at)
    ]


def _view_name(view: tuple[int, ...], is_kept: bool) -> str:
    """Older results kept only a video's first frame."""
    image, frame, overview = view
    name = f"image {image}" if frame < 0 else f"frame {frame}" + ", over the first" * (not is_kept)
    return name + ", thumbnail" * int(overview)
