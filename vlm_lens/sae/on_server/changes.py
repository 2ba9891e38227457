"""What the edits of an SAE's features do to one sample's activation."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.errors import InputError
from vlm_lens.sae.on_server.coder import Coder, Features

FeatureChange = Callable[[Features, Context], Features]


class Splice:
    """Encodes, changes the features and decodes. `where` chooses rows, and None is all that the edit gets.

    With a `seed`, each row moves as far as it would have, along a random direction.
    """

    def __init__(
        self,
        coder: Coder,
        change: FeatureChange | None,
        keeps_error: bool,
        where: Callable[[Context], Tensor] | None,
        seed: int | None = None,
    ) -> None:
        self.coder = coder
        self.change = change
        self.keeps_error = keeps_error
        self.where = where
        self.seed = seed

    def __call__(self, x: Float[Tensor, "token ..."], ctx: Context) -> Float[Tensor, "token ..."]:
        rows = x.flatten(1)
        features = self.coder.encode(rows)
        decoded = self.coder.decode(self._changed(features, ctx), rows)
        # As a step from x, so that a row whose features stay is left to the bit.
        step = decoded - (self.coder.decode(features, rows) if self.keeps_error else rows)
        if self.seed is not None:
            direction = torch.randn(step.shape[1], generator=ctx.generator(self.seed, shared=True)).to(step)
            step = step.norm(dim=-1, keepdim=True) * direction / direction.norm()
        if self.where is not None:
            step = step * self.where(ctx)[:, None]
        return x + step.view(x.shape)

    def _changed(self, features: Features, ctx: Context) -> Features:
        if self.change is None:
            return features
        changed = self.change(features.clone(), ctx)
        if not isinstance(changed, Tensor) or changed.shape != features.shape:
            raise InputError(
                f"`change` must return a tensor of the features' shape, {tuple(features.shape)}."
            )
        return changed


class Rescale:
    """features * factor + amount"""

    def __init__(self, factor: float, amount: float) -> None:
        self.factor = factor
        self.amount = amount

    def __call__(self, features: Features, ctx: Context) -> Features:
        return features * self.factor + self.amount
