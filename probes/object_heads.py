"""Which attention heads look at a labelled object from the last position, where the next token is chosen."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl
from vlm_lens.errors import InputError


def object_heads(concept: str, sites: str | list[str] = "blocks.*.hook_pattern") -> vl.Probe:
    """For samples of one photo, whose `labels[concept]` is a boolean mask [height, width].

    A key is on the object if its centre is. With no such key, a layer's values are NaN.

    mass   the last position's attention on the object
    focus  the object's share of the attention on the photo, over its share of the keys: 1 is chance
    """

    @vl.probe(sites, tokens="last", dims=["head"])
    def heads(x: Float[Tensor, "1 head key"], ctx: vl.Context) -> dict[str, Tensor]:
        keys, mask = ctx.key_patches, torch.as_tensor(ctx.labels[concept]).bool().cpu()
        if [mask.shape[::-1]] != ctx.sample.sizes:
            raise InputError(f"{ctx.sample_id} needs one photo, and a mask of its [height, width].")
        boxes = keys.boxes[keys.placed]
        column, row = ((boxes[:, :2] + boxes[:, 2:]) / 2).long().T
        inside, on_photo = mask[row, column], x[0].cpu()[:, keys.placed]
        mass = on_photo[:, inside].sum(-1).where(inside.any(), torch.nan)
        return {"mass": mass, "focus": mass / on_photo.sum(-1) / inside.float().mean()}

    return heads
