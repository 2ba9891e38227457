"""How deep in the model the reply's first token is settled. It compares sites, so it is a class."""

from __future__ import annotations

from jaxtyping import Float
from torch import Tensor

import vlm_lens as vl

Sums = dict[str, Float[Tensor, " 3"]]  # by site: probability, agreement, samples


class AnswerDepth:
    """Decodes the last position after each block, and follows the token that the last block chooses.

    probability  that token's, as a mean over samples
    agreement    the share of samples in which it is already the likeliest
    """

    sites, tokens = "blocks.*.hook_resid_post", "last"

    def read(self, x: Float[Tensor, "1 d"], ctx: vl.Context) -> Float[Tensor, " vocab"]:
        return ctx.unembed(x[0]).softmax(-1).cpu()

    def update(self, state: Sums | None, readings: dict[str, Tensor], ctx: vl.Context) -> Sums:
        chosen = list(readings.values())[-1].argmax()
        new = {site: p.new_tensor([p[chosen], p.argmax() == chosen, 1]) for site, p in readings.items()}
        return new if state is None else self.merge(state, new)

    def merge(self, a: Sums, b: Sums) -> Sums:
        return {site: a[site] + b[site] for site in a}

    def export(self, state: Sums) -> dict[str, dict[str, Tensor]]:
        return {site: {"probability": p / n, "agreement": hits / n} for site, (p, hits, n) in state.items()}
