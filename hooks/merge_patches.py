"""Coarsens the grid of visual tokens, to ask how much detail an answer needs."""

from __future__ import annotations

from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl


def merge_patches(model: vl.HookedVLM, size: int = 2, sites: str | list[str] | None = None) -> vl.Edit:
    """Gives each square of `size` by `size` tokens its mean. Squares at a grid's far edges may be smaller.

    By default it acts wherever the photo enters the language model. The number of tokens stays the same.
    """

    @vl.edit(sites or model.sites.visual_inputs, tokens="image")
    def merge(x: Float[Tensor, "token d"], ctx: vl.Context) -> Tensor:
        if not ctx.grids:
            ctx.idle = "its tokens lie on no grid."
        merged = x.clone()
        for grid in ctx.grids:
            for band in grid.split(size, 0):
                for square in band.split(size, 1):
                    merged[square] = x[square].mean((0, 1))
        return merged

    return merge
