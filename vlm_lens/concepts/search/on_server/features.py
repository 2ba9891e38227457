"""What a detector reads: a site's patches through a transport, against a vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.head import Head
from vlm_lens.engine.reducers import Reducer
from vlm_lens.lens.on_server.records import Records
from vlm_lens.lens.on_server.vocabulary import row_moments
from vlm_lens.stats.search.labels import float64_device

BLOCK = 4096


class Readout:
    """An item's score is `features(x) @ rows()[item]`: its logit before any soft cap, or its log-probability."""

    def __init__(self, affine: Any, scoring: str, head: Head) -> None:
        self.affine = affine
        self.scoring = scoring
        self.head = head

    def features(self, x: Float[Tensor, "patch width"]) -> Float[Tensor, "patch d"]:
        with torch.no_grad(), torch.autocast(self.head.device.type, enabled=False):
            normed = self.head.normalise(self.affine(x.to(self.head.device).float()))
            if self.scoring == "logits":
                return normed
            chunks = normed.to(self.head.device, self.head.dtype).split(256)
            totals = torch.cat([self.head.project(chunk).float().logsumexp(-1) for chunk in chunks])
        return torch.cat([normed, -totals.to(normed.device)[:, None]], dim=1)

    def rows(self) -> Float[Tensor, "vocab d"]:
        rows = self.head.rows()
        return rows if self.scoring == "logits" else torch.cat([rows, rows.new_ones(len(rows), 1)], dim=1)


class ItemScores(Reducer):
    """A reducer for a few items' scores. The state has, for each sample, {site: [cell, item]} and its places."""

    tokens = "image"

    def __init__(self, maps: dict[str, Any], scoring: str, items: dict[str, Tensor]) -> None:
        self.sites = list(maps)
        self.maps = maps
        self.scoring = scoring
        self.items = items

    def read(self, x: Float[Tensor, "token width"], ctx: Context) -> Float[Tensor, "cell item"]:
        site = str(ctx.site)
        features = Readout(self.maps[site], self.scoring, ctx.head).features(ctx.pool(x)[0]).cpu().double()
        rows = ctx.head.rows(self.items[site]).cpu().double()
        # Log-probabilities have one more feature, which every item takes whole.
        return features @ torch.nn.functional.pad(rows, (0, features.shape[1] - rows.shape[1]), value=1).T

    def update(self, state: Any, readings: dict[str, Tensor], ctx: Context) -> list[dict[str, Tensor]]:
        return [*(state or []), {**Records([]).record({}, ctx), **readings}]

    def merge(self, a: list[dict[str, Tensor]], b: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        return a + b


class _Unembedding:
    def __init__(self, rows: Float[Tensor, "vocab d"]) -> None:
        self.rows = rows

    def __call__(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token vocab"]:
        return x.to(self.rows) @ self.rows.T


def random_head(head: Head, seed: int) -> Head:
    """The model's final norm before Gaussian items with its vocabulary's size, mean and covariance."""
    real = head.rows()
    device = float64_device(real.device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        mean, covariance = row_moments(real, torch.ones(real.shape[1], dtype=torch.float64, device=device))
        values, vectors = torch.linalg.eigh(covariance)
        # The symmetric root doesn't depend on the signs of the eigenvectors, which differ between devices.
        root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
        rows = torch.empty_like(real)
        generator = torch.Generator().manual_seed(seed)
        for part in rows.split(BLOCK):
            part.copy_(torch.randn(part.shape, generator=generator).to(root) @ root + mean)
    return Head(head.norm, _Unembedding(rows), head.softcap, head.d_model, head.dtype, head.device, rows)
