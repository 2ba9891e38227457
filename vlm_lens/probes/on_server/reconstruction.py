"""Sums from which an SAE's error and sparsity follow, for image and text tokens apart."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Reducer
from vlm_lens.sae.on_server.coder import Coder
from vlm_lens.stats.search.labels import float64_device

MODALITIES = ("image", "text")
Sums = dict[str, Tensor]


class ReconstructionReducer(Reducer):
    """Each sum's first axis is the modality. `squares` is of the activations, and `error` of what is missed."""

    def __init__(self, site: str, tokens: tuple[str, ...], coder: Coder) -> None:
        self.sites = site
        self.tokens = tokens
        self.coder = coder

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> Sums:
        x = x.flatten(1)
        features = self.coder.encode(x)
        decoded = self.coder.decode(features, x)
        image = ctx.mask("image")
        each = {
            "count": torch.ones_like(image),
            "sum": x,
            "error": (x - decoded).square().sum(-1),
            "cosine": torch.nn.functional.cosine_similarity(x, decoded),
        }
        device = float64_device(x.device)
        members = torch.stack([image, ~image])
        weights = members.to(device).double()
        sums = {name: weights @ value.to(device).double() for name, value in each.items()}
        sums["squares"] = weights @ x.to(device).double().square().sum(-1)
        sums["fired"] = (members.float() @ (features != 0).float()).long()
        return sums

    def update(self, state: Sums | None, readings: dict[str, Any], ctx: Context) -> Sums:
        new: Sums = dict(*readings.values())
        return new if state is None else self.merge(state, new)

    def merge(self, a: Sums, b: Sums) -> Sums:
        return {name: a[name] + b[name] for name in a}
