"""High-norm visual tokens, which can draw attention and dominate any statistic over tokens."""

from __future__ import annotations

from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl


def sink_tokens(sites: str | list[str] = "blocks.*.hook_visual", factor: float = 5.0) -> vl.Probe:
    """A token is high if its norm is over `factor` times the photo's median.

    count    how many tokens are high
    largest  the largest norm, in medians
    energy   the high tokens' share of the summed squared norms
    """

    @vl.probe(sites, tokens="image")
    def sinks(x: Float[Tensor, "token d"], ctx: vl.Context) -> dict[str, Tensor]:
        norms = x.norm(dim=-1)
        ratios = norms / norms.quantile(0.5)
        high, squares = ratios > factor, norms.square()
        return {"count": high.sum(), "largest": ratios.max(), "energy": squares[high].sum() / squares.sum()}

    return sinks
