"""Moves visual tokens to each other's places, to ask whether their order matters."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl


def shuffle_patches(model: vl.HookedVLM, seed: int = 0) -> vl.Edit:
    """Permutes each tile's tokens, in the same way wherever they enter the language model.

    A token keeps what the tower told it of its place, and cross-attention ignores the order altogether.
    """

    @vl.edit(model.sites.visual_inputs, tokens="image")
    def shuffle(x: Float[Tensor, "token d"], ctx: vl.Context) -> Tensor:
        if not ctx.grids:
            ctx.idle = "its tokens lie on no grid."
        generator, order = ctx.generator(seed, shared=True), torch.arange(len(x))
        for grid in ctx.grids:
            places = grid.flatten()
            order[places] = places[torch.randperm(len(places), generator=generator)]
        return x[order.to(x.device)]

    return shuffle
