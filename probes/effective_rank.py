"""How many directions a photo's tokens spread over."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl


def effective_rank(sites: str | list[str] = "blocks.*.hook_visual", tokens: str = "image") -> vl.Probe:
    """The exponential of the entropy of the centred tokens' singular values, scaled to sum to 1.

    It is k for an even spread over k directions, and always below the number of tokens, so compare only equal
    numbers. Tokens that are all alike give NaN.
    """

    @vl.probe(sites, tokens)
    def rank(x: Float[Tensor, "token d"], ctx: vl.Context) -> Tensor:
        x = x.cpu().double()  # in float32, the rounding of a large mean would count as spread
        values = torch.linalg.svdvals(x - x.mean(0))
        return torch.exp(torch.special.entr(values / values.sum()).sum())

    return rank
