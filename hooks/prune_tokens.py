"""Drops the visual tokens that get least attention in one layer from all the layers after it."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl
from vlm_lens.errors import InputError


def prune_tokens(model: vl.HookedVLM, after: int, keep: float = 0.5) -> vl.Edit:
    """Keeps the share `keep` that the prompt's last position attends to most in layer `after`, over all heads.

    The others are masked as keys, so the text gets what it would if they were removed and the rest kept their
    positions. No time is saved. For models whose visual tokens are in context.
    """
    if model.adapter.paradigm != "in-ct" or not 0 <= after < model.adapter.n_layers - 1 or not 0 <= keep <= 1:
        raise InputError("Pruning needs an in-context model, a layer before its last, and 0 <= keep <= 1.")
    image_role, note = vl.ROLES.index("image"), f"pruned after {after} to {keep}"

    @vl.edit([f"blocks.{layer}.attn.hook_pattern" for layer in range(after, model.adapter.n_layers)])
    def prune(x: Float[Tensor, "query head key"], ctx: vl.Context) -> Tensor:
        if ctx.layer == after:
            if ctx.step == 0:  # the choice is made once, and holds through the reply
                image = (ctx.key_roles == image_role).nonzero()[:, 0]
                asking = x[~ctx.mask("answer")][-1]  # a forced answer mustn't help to choose
                order = asking.mean(0).cpu()[image].argsort(descending=True, stable=True)
                ctx.scratch[note] = image[order[round(keep * len(image)) :]]
            return x
        if note not in ctx.scratch:
            raise InputError(f"Pruning starts at layer {after}, so sweep it whole: by=().")
        if not len(dropped := ctx.scratch[note]):
            return x
        kept = x.index_fill(-1, dropped.to(x.device), 0)
        # A dropped token may have had only dropped ones to attend to.
        return kept / kept.sum(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)

    return prune
