"""Turns the text's attention to the photo up or down."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl
from vlm_lens.errors import InputError


def boost_image(factor: float, sites: str | list[str] = "blocks.*.attn.hook_pattern") -> vl.Edit:
    """Multiplies the weights on visual keys and rescales each row, as adding log(factor) to their scores would.

    It acts on every query but the visual tokens' own, the reply's included.
    """
    if not factor > 0:
        raise InputError("The factor must be above 0. For none, use vl.edits.block_attention.")
    image_role = vl.ROLES.index("image")

    @vl.edit(sites, tokens=[role for role in vl.ROLES if role != "image"])
    def boost(x: Float[Tensor, "query head key"], ctx: vl.Context) -> Tensor:
        image = (ctx.key_roles == image_role).to(x.device)
        if image.all() or not image.any():
            ctx.idle = "no layer shares its attention between a photo and text. Try vl.edits.scale_gates."
        raised = torch.where(image, x * factor, x)
        return raised * (x.sum(-1, keepdim=True) / raised.sum(-1, keepdim=True))

    return boost
