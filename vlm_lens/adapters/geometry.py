"""Building blocks for an adapter's geometry."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.tokens import Patches
from vlm_lens.errors import UnsupportedModelError

Box = tuple[float, float, float, float]
Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class View:
    """One picture that the tower sees: `region` of a photo of `size`. The other fields are those of `Patches`."""

    region: Box
    size: Size
    image: int
    tile: int = 0
    frame: int = -1
    overview: bool = False

    @property
    def fields(self) -> dict[str, int]:
        return {"image": self.image, "tile": self.tile, "frame": self.frame, "overview": self.overview}


def cover(views: Iterable[View], pixels: int, cell: int, cls: int = 0) -> Patches:
    """View by view, `cls` tokens with no place and then a raster of cells.

    Each view is `pixels` square as the model gets it, and each token `cell` square. Where that doesn't divide,
    the far edges go unseen.
    """
    side = pixels // cell
    parts = []
    for view in views:
        seen = shrink(view.region, side * cell / pixels)
        parts += [Patches(cls, **view.fields), grid(side, side, seen, view.size, **view.fields)]
    return Patches.join(parts)


def tiles_then_thumbnail(image: int, size: Size, rows: int, columns: int) -> list[View]:
    """A photo stretched over a grid of tiles, then whole. With no rows it is only shown whole."""
    tiles = split(whole(size), rows, columns) if rows else []
    views = [View(region, size, image, tile) for tile, region in enumerate(tiles)]
    return [*views, View(whole(size), size, image, len(tiles), overview=bool(tiles))]


def frames(sizes: list[Size], counts: list[int]) -> list[View]:
    """Each frame of each video, stretched."""
    return [
        View(whole(size), size, video, frame=frame)
        for video, (size, count) in enumerate(zip(sizes, counts, strict=True))
        for frame in range(count)
    ]


def grid(rows: int, columns: int, region: Box, size: Size, **fields: int) -> Patches:
    """Tokens in raster order that evenly cover `region` of a photo of `size` (width, height).

    The region may run over the photo's edge, as padding does: boxes are cut to the photo, and a token
    wholly outside has no place. `fields` are those of `Patches`, such as `image` and `tile`.
    """
    x = torch.linspace(region[0], region[2], columns + 1, dtype=torch.float64)
    y = torch.linspace(region[1], region[3], rows + 1, dtype=torch.float64)
    return lattice(y.unfold(0, 2, 1), x.unfold(0, 2, 1), size, **fields)


def lattice(ys: Float[Tensor, "row 2"], xs: Float[Tensor, "column 2"], size: Size, **fields: int) -> Patches:
    """As `grid`, from where each row and each column starts and ends."""
    x = xs.clamp(0, size[0]).float()
    y = ys.clamp(0, size[1]).float()
    row = torch.arange(len(y)).repeat_interleave(len(x))
    column = torch.arange(len(x)).repeat(len(y))
    boxes = torch.stack([x[column], y[row]], -1).flatten(1)
    slivers = (boxes[:, 2:] - boxes[:, :2] < 1e-6 * torch.tensor(size)).any(-1)  # rounding, at the edge
    boxes[slivers] = torch.nan
    return Patches(len(row), boxes=boxes, row=row, column=column, **{"tile": 0, **fields})


def whole(size: Size) -> Box:
    return (0, 0, *size)


def split(region: Box, rows: int, columns: int) -> list[Box]:
    """Equal tiles in raster order."""
    x0, y0, x1, y1 = region
    x = [x0 + (x1 - x0) * column / columns for column in range(columns + 1)]
    y = [y0 + (y1 - y0) * row / rows for row in range(rows + 1)]
    return [(x[c], y[r], x[c + 1], y[r + 1]) for r in range(rows) for c in range(columns)]


def shrink(region: Box, share: float) -> Box:
    """The top left of a region: a patch size that doesn't divide the tile leaves its far edges unseen."""
    x0, y0, x1, y1 = region
    return (x0, y0, x0 + (x1 - x0) * share, y0 + (y1 - y0) * share)


def centred(region: Box, resized: Size, window: Size) -> Box:
    """`region` is resized, then cropped or padded about its centre to `window`: what that window shows."""
    edges = []
    for start, end, have, want in zip(region[:2], region[2:], resized, window, strict=True):
        scale = (end - start) / have
        offset = int((have - want) / 2)
        edges.append((start + offset * scale, start + (offset + want) * scale))
    return (edges[0][0], edges[1][0], edges[0][1], edges[1][1])


def squared(size: Size) -> Box:
    """A photo padded about its centre to a square."""
    return centred(whole(size), size, (max(size), max(size)))


def framed(size: Size, setting: Callable[[str], Any], region: Box | None = None) -> Box:
    """What transformers' usual resize and centre crop keep of a photo, or of a `region` of it."""
    region = region or whole(size)
    if not setting("do_center_crop"):
        return region
    width = round(region[2] - region[0])
    height = round(region[3] - region[1])
    target = {name: value for name, value in dict(setting("size")).items() if value}
    if not setting("do_resize"):
        resized = (width, height)
    elif target.keys() == {"height", "width"}:
        resized = (target["width"], target["height"])
    elif target.keys() == {"shortest_edge"}:
        short = target["shortest_edge"]
        long = target["shortest_edge"] * max(width, height) // min(width, height)
        resized = (short, long) if width <= height else (long, short)
    else:
        raise UnsupportedModelError(f"Can't place a centre crop after size={target}. Use shortest_edge.")
    crop = dict(setting("crop_size"))
    return centred(region, resized, (crop["width"], crop["height"]))
