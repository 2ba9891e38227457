"""A result's groups, and how their panels are laid out: a row for each, or all on shared axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from vlm_lens.errors import InputError
from vlm_lens.viz.averages import average
from vlm_lens.viz.canvas import Canvas
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.sharing import Series, Shared
from vlm_lens.viz.style import plain, shortened

MOST_APART = 6  # more groups than this share their axes, unless the user says otherwise
COLUMNS = 3


class Group(NamedTuple):
    name: str  # such as "task = ocr"; "" for a result without groups. It isn't yet `plain`.
    data: xr.Dataset  # its means, with their standard errors


class Panel(NamedTuple):
    draw: Callable[[Any, list[Group]], None]  # given the axes and the groups to draw there
    shared: bool = True  # whether it can show several groups


def groups(result: Drawable, label: str | None = None) -> list[Group]:
    """Each group's means, named after `label` too. A per-sample result is averaged here, with standard errors."""
    data = result.dataset
    field = result.meta.get("groupby")
    if field not in data.coords or not data[field].ndim:
        return [Group(label or "", _averaged(data))]
    dim = data[field].dims[0]
    labels = pd.Series(data[field].to_numpy())
    found = []
    for value, members in labels.groupby(labels, sort=False).indices.items():
        part = data.isel({dim: members[0] if dim == field else members})
        found.append(Group(", ".join(filter(None, [label, f"{field} = {value}"])), _averaged(part)))
    return found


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


def are_together(canvas: Canvas, count: int, together: bool | None) -> bool:
    """Whether `count` groups share their axes: by default if they are many, or more than the user's axes."""
    if together is None:
        together = count > (len(canvas.given) or MOST_APART)
    return together and count > 1


def draw_panels(
    canvas: Canvas,
    parts: list[Group],
    panels: Mapping[str, Panel],
    show: str | Sequence[str] | None,
    together: bool | None,
    size: tuple[float, float] = (5.2, 3.8),
    most: int | None = None,
) -> None:
    """The panels named in `show`. By default the first `most`, or as many as the user's axes can hold."""
    shared = are_together(canvas, len(parts), together)
    rows = [parts] if shared else [[part] for part in parts]
    if show is None:
        names = [name for name, panel in panels.items() if panel.shared or not shared][:most]
        names = names[: max(canvas.most(len(names) * len(rows)) // len(rows), 1)]
    else:
        names = [show] if isinstance(show, str) else list(show)
        _check_panels(names, panels, shared)
    columns = len(names) if len(names) > 1 else COLUMNS
    width, height = size
    if len(parts) > 2 * MOST_APART and shared:  # room for the groups' names
        width, height = 1.5 * width, 7.5
    axes = canvas.panels(len(rows) * len(names), columns, width, height, sharey="col" if names[1:] else True)
    for ax, (row, name) in zip(axes, [(row, name) for row in rows for name in names], strict=True):
        panels[name].draw(ax, row)


def _check_panels(names: list[str], panels: Mapping[str, Panel], shared: bool) -> None:
    if not names or not set(names) <= set(panels):
        raise InputError(f"This plot can't show {names!r}. Its panels are {', '.join(map(repr, panels))}.")
    for name in names:
        if shared and not panels[name].shared:
            raise InputError(
                f"Groups can't share the panel {name!r}. Choose one with .sel(...), or pass together=False."
            )


def series_of(parts: list[Group], field: str, **places: int) -> list[Series]:
    """Each group's means of one field, or of the part of it at these places along its axes."""
    chosen = [(part.name, part.data.isel(places)) for part in parts]
    return [Series(name, data[field], data.get(f"{field}_sem")) for name, data in chosen]


def entitle(ax: Any, parts: list[Group], otherwise: str = "", detail: str = "") -> None:
    """Names the group that a panel shows, if it shows only one, and of only one run."""
    alone = len(parts) == 1 and Shared.on(ax).runs < 2
    name = plain(shortened(parts[0].name, 48)) if alone else ""
    if title := "\n".join(filter(None, [name or otherwise, detail])):
        ax.set_title(title)
    elif ax.get_title() == Shared.on(ax).title:  # an earlier run's name, and not the user's title
        ax.set_title("")
    Shared.on(ax).title = title
