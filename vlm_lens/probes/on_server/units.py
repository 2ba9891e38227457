"""Reducers over units, which are a site's channels, directions in it, or an SAE's features."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring, Reducer, photo_key
from vlm_lens.errors import SiteError
from vlm_lens.probes.on_server.lens import PLACES
from vlm_lens.stats.search.labels import float64_device

FACTS = ("key", "sample", "image", "frame", "token")  # of each patch that is kept
Kept = dict[str, Tensor]


class Channels:
    """`chosen` is None for all."""

    def __init__(self, chosen: list[int] | None) -> None:
        self.chosen = chosen

    def encode(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token unit"]:
        return x if self.chosen is None else x[:, self.chosen]


class Projections:
    def __init__(self, directions: Float[Tensor, "unit d"]) -> None:
        self.directions = directions

    def encode(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token unit"]:
        self.directions = self.directions.to(x.device)
        return x @ self.directions.T


def text_key(text: str) -> int:
    """A number that stands for a sample's id or a patch, so that a state is tensors alone."""
    key = 1
    for byte in text.encode(errors="surrogatepass"):
        key = (key * 6364136223846793005 + byte) % (2**61 - 1)
    return key


def _placed(ctx: Context) -> Int[Tensor, " patch"]:
    if not len(rows := ctx.patches.placed.nonzero()[:, 0]):
        raise SiteError(
            f"The tokens at {ctx.site} have no place in the photo. Read the vision tower's sites."
        )
    return rows


class TopPatchesReducer(Reducer):
    """Keeps each unit's `top` patches: `score` [unit, rank], and their `boxes` and `facts`.

    Patches with the same key count once, so a photo that is asked many questions doesn't fill the list. Equal
    values are ranked by key, and so the order of the data changes nothing. The state also has `count`, and each
    unit's `sum` and how often it was `active`.
    """

    tokens = "image"

    def __init__(self, site: str, units: Any, top: int, one_per_photo: bool, sign: int, sparse: bool) -> None:
        self.sites = site
        self.units = units
        self.top = top
        self.one_per_photo = one_per_photo
        self.sign = sign
        self.sparse = sparse  # 0 then means that the unit is silent

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> Kept:
        rows = _placed(ctx)
        images = ctx.patches.image[rows]
        kept, *others = [self._read_photo(x, rows[images == n], n, ctx) for n in images.unique().tolist()]
        for other in others:
            kept = self.merge(kept, other)
        return kept

    def _read_photo(
        self, x: Float[Tensor, "token ..."], rows: Int[Tensor, " patch"], image: int, ctx: Context
    ) -> Kept:
        values = self.units.encode(x.flatten(1)[rows.to(x.device)]).T
        scores = self.sign * values
        if self.sparse:
            scores = scores.masked_fill(scores <= 0, -torch.inf)
        scores, best = scores.sort(descending=True, stable=True)
        kept = 1 if self.one_per_photo else self.top
        best = best[:, :kept]
        return {
            "score": scores[:, :kept].clone(),
            "boxes": ctx.boxes[rows.to(x.device)][best],
            "facts": self._facts(rows, image, ctx).to(x.device)[best],
            "count": torch.tensor(len(rows)),
            "sum": values.sum(1).to(float64_device(x.device)).double(),
            "active": (self.sign * values > 0).sum(1),
        }

    def update(self, state: Kept | None, readings: dict[str, Kept], ctx: Context) -> Kept:
        (new,) = readings.values()
        return new if state is None else self.merge(state, new)

    def merge(self, a: Kept, b: Kept) -> Kept:
        joined = {name: torch.cat([a[name], b[name]], 1) for name in ("score", "boxes", "facts")}
        keys, by_key = joined["facts"][..., 0].sort(stable=True)
        scores, by_score = joined["score"].gather(1, by_key).sort(descending=True, stable=True)
        repeated = _repeats(keys.gather(1, by_score))
        scores, by_rank = scores.masked_fill(repeated, -torch.inf).sort(descending=True, stable=True)
        order = by_key.gather(1, by_score).gather(1, by_rank[:, : self.top])
        return {
            "score": scores[:, : self.top],
            **{name: joined[name].take_along_dim(order[..., None], 1) for name in ("boxes", "facts")},
            **{name: a[name] + b[name] for name in ("count", "sum", "active")},
        }

    def _facts(self, rows: Int[Tensor, " patch"], image: int, ctx: Context) -> Int[Tensor, "patch fact"]:
        patches = ctx.patches[rows]
        token = torch.arange(len(rows))
        key = text_key(_shown(image, ctx)) + token * (not self.one_per_photo)
        sample = torch.full_like(token, text_key(ctx.sample_id))
        return torch.stack([key, sample, patches.image, patches.frame, rows], -1)


def _shown(image: int, ctx: Context) -> str:
    """Names one of the sample's photos by its own pixels, whatever others stand beside it."""
    hashes = ctx.sample.photo_hashes
    if len(hashes) == len(ctx.sample.sizes):
        return photo_key([hashes[image]])
    return f"{image} {photo_key(hashes) or ctx.sample_id}"  # a video has a hash for each frame


def _repeats(keys: Int[Tensor, "unit rank"]) -> Tensor:
    """Whether an earlier entry of the row has the same key."""
    ordered, order = keys.sort(stable=True)
    again = torch.nn.functional.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    return torch.zeros_like(again).scatter(1, order, again)


class FeatureMapsReducer(Measuring):
    reduce = "none"
    tokens = "image"

    def __init__(self, site: str, units: Any) -> None:
        self.sites = site
        self.units = units

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> dict[str, Tensor]:
        _placed(ctx)
        patches = ctx.patches
        places = {name: getattr(patches, name).long() for name in PLACES}
        return {"activation": self.units.encode(x.flatten(1)).T, "boxes": patches.boxes, **places}

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        return dict(*readings.values())
