"""Whether tokens that lie side by side in the photo are still alike."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl


def neighbour_similarity(sites: str | list[str] = "blocks.*.hook_visual") -> vl.Probe:
    """The mean cosine between tokens that share an edge, after taking away their grid's mean direction.

    It is about 0 for tokens in a random order, and -1 for a chequerboard. Each tile is a grid of its own.
    """

    @vl.probe(sites, tokens="image")
    def neighbours(x: Float[Tensor, "token d"], ctx: vl.Context) -> Tensor:
        cosines = []
        x = x / x.norm(dim=-1, keepdim=True)  # or one sink token would be the mean, and align all the others
        for grid in ctx.grids:
            centred = x[grid] - x[grid].mean((0, 1))
            unit = centred / centred.norm(dim=-1, keepdim=True)
            down, across = unit[1:] * unit[:-1], unit[:, 1:] * unit[:, :-1]
            cosines += [down.sum(-1).flatten(), across.sum(-1).flatten()]
        return torch.cat(cosines).mean()

    return neighbours
