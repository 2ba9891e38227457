"""Building blocks for an adapter's geometry."""

from __future__ import annotations

import torch

from vlm_lens.adapters.tokens import Patches

Box = tuple[float, float, float, float]


def grid(rows: int, columns: int, region: Box, size: tuple[int, int], **fields: int) -> Patches:
    """Tokens in raster order that evenly cover `region` of a photo of `size` (width, height).

    The region may run over the photo's edge, as padding does: boxes are cut to the photo, and a token
    wholly outside has no place. `fields` are those of `Patches`, such as `image` and `tile`.
    """
    x = torch.linspace(region[0], region[2], columns + 1, dtype=torch.float64).clamp(0, size[0]).float()
    y = torch.linspace(region[1], region[3], rows + 1, dtype=torch.float64).clamp(0, size[1]).float()
    row, column = torch.arange(rows).repeat_interleave(columns), torch.arange(columns).repeat(rows)
    boxes = torch.stack([x[column], y[row], x[column + 1], y[row + 1]], -1)
    slivers = (boxes[:, 2:] - boxes[:, :2] < 1e-6 * torch.tensor(size)).any(-1)  # rounding, at the edge
    boxes[slivers] = torch.nan
    return Patches(rows * columns, boxes=boxes, row=row, column=column, **{"tile": 0, **fields})


def whole(size: tuple[int, int]) -> Box:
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
