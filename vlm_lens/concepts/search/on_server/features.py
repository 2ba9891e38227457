"""What a detector reads: a site's patches through a transport, against a vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.concepts.search.on_server.heads import rows_and_one
from vlm_lens.engine.context import Context
from vlm_lens.engine.head import Head
from vlm_lens.engine.reducers import Reducer
from vlm_lens.lens.on_server.records import Records

BLOCK = 1024  # patches


class Readout:
    """An item's score is `features(x) @ rows()[item]`: its logit before any soft cap, or its log-probability."""

    def __init__(self, affine: Any, scoring: str, head: Head) -> None:
        self.affine = affine
        self.scoring = scoring
        self.head = head

    def features(self, x: Float[Tensor, "patch width"]) -> Float[Tensor, "patch d"]:
        normed = self.normalise(x)
        return normed if self.scoring == "logits" else torch.cat([normed, self.offsets(normed)], dim=1)

    def rows(self) -> Float[Tensor, "vocab d"]:
        return self.head.rows() if self.scoring == "logits" else rows_and_one(self.head)

    def normalise(self, x: Float[Tensor, "patch width"]) -> Float[Tensor, "patch d"]:
        with torch.no_grad(), torch.autocast(self.head.device.type, enabled=False):
            return self.head.normalise(self.affine(x.to(self.head.device).float()))

    def offsets(self, normed: Float[Tensor, "patch d"]) -> Float[Tensor, "patch 1"]:
        """What turns a patch's logits into log-probabilities."""
        with torch.no_grad(), torch.autocast(self.head.device.type, enabled=False):
            chunks = normed.to(self.head.device, self.head.dtype).split(256)
            parts = (part for chunk in chunks for part in self.head.project(chunk).split(32))
            totals = torch.cat([part.float().logsumexp(-1) for part in parts])
        return -totals.to(normed.device)[:, None]


class Features:
    """`readout.features(x)`, made again for each block of rows that a search reads.

    In float32 they would take twice the memory of a half-precision x, and several times a tower's.
    """

    ndim = 2
    dtype = torch.float32

    def __init__(self, readout: Readout, x: Float[Tensor, "patch width"]) -> None:
        self.readout = readout
        self.x = x
        self.device = readout.head.device
        self.offsets = None  # which are kept, since each costs a product with the whole vocabulary
        if readout.scoring != "logits":
            self.offsets = torch.cat([readout.offsets(readout.normalise(part)) for part in x.split(BLOCK)])
        self.shape = torch.Size([len(x), readout.head.d_model + (self.offsets is not None)])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | list[int]) -> Float[Tensor, "row d"]:
        normed = self.readout.normalise(self.x[rows])
        return normed if self.offsets is None else torch.cat([normed, self.offsets[rows]], dim=1)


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
