"""Reducers that fetch what edits are made of: other photos' tokens, and words' directions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.edits.on_server.changes import layout, seen_by_image
from vlm_lens.edits.on_server.selections import Selection, candidates
from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring, Reducer
from vlm_lens.errors import UnsupportedModelError
from vlm_lens.lens.on_server.vocabulary import mean_rows


class Whole(Measuring):
    """Each site's rows as an edit would get them, and their layout."""

    reduce = "none"
    sees_padding = True

    def __init__(self, sites: list[str], tokens: Any, positions: Selection | None, both_ways: bool) -> None:
        self.sites = sites
        self.tokens = tokens
        self.positions = positions
        self.both_ways = both_ways

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> dict[str, Tensor]:
        rows = self.positions.choose(ctx) if self.positions else slice(None)
        return {f"{ctx.site}": x[rows], f"layout {ctx.site}": layout(ctx)[rows]}

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        found = {name: value for reading in readings.values() for name, value in reading.items()}
        return {
            **found,
            "seen": seen_by_image(ctx, self.both_ways),
            "forced": torch.tensor(ctx.sample.forced),
        }


class Pool(Reducer):
    """Each site's sum and count of tokens, and the `size` tokens that drew the highest lots."""

    def __init__(
        self, sites: list[str], size: int, seed: int, tokens: Any = "image", chosen: Selection | None = None
    ) -> None:
        """`chosen` picks among the positions of the sequence. Without it, the tokens that show the photo count."""
        self.sites = sites
        self.tokens = tokens
        self.chosen = chosen
        self.size = size
        self.seed = seed

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> dict[str, Tensor]:
        x = x.cpu()[self.chosen.choose(ctx) if self.chosen and ctx.space == "sequence" else candidates(ctx)]
        lots = torch.rand(len(x), dtype=torch.float64, generator=ctx.generator(self.seed, shared=True))
        return {"sum": x.double().sum(0), "count": torch.tensor(len(x)), **self._best(lots, x)}

    def update(self, state: Any, readings: dict[str, Any], ctx: Context) -> Any:
        return readings if state is None else self.merge(state, readings)

    def merge(self, a: Any, b: Any) -> Any:
        return {
            site: {
                **{name: a[site][name] + b[site][name] for name in ("sum", "count")},
                **self._best(*(torch.cat([a[site][name], b[site][name]]) for name in ("lots", "pool"))),
            }
            for site in a
        }

    def _best(self, lots: Float[Tensor, " token"], x: Float[Tensor, "token ..."]) -> dict[str, Tensor]:
        kept = lots.argsort(descending=True, stable=True)[: self.size]
        return {"lots": lots[kept], "pool": x[kept]}


class Readers(Measuring):
    """For each word, the direction in the last block's output along which its score grows."""

    reduce = "none"

    def __init__(self, spellings: Sequence[Sequence[int]], centred: bool) -> None:
        self.spellings = spellings
        self.centred = centred

    def read(self, x: Tensor, ctx: Context) -> bool:
        return True

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        ones = torch.ones(ctx.head.d_model, device=ctx.head.device)
        gain, opposite = ctx.head.normalise(torch.stack([ones, -ones])).cpu()
        if not gain.any() or not torch.allclose(gain, -opposite):
            raise UnsupportedModelError(
                "A word's direction is defined only for models that end in an RMS norm."
            )
        every = ctx.head.rows()
        rows = mean_rows(every, self.spellings).cpu()
        if self.centred:  # what all words share moves no probability
            rows = rows - torch.stack([part.float().sum(0).cpu() for part in every.split(8192)]).sum(0) / len(
                every
            )
        return {"directions": rows * gain}
