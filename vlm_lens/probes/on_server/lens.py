"""The likeliest words for each patch, after its transport."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.finite import not_finite
from vlm_lens.engine.padding import on_host
from vlm_lens.engine.reducers import Measuring
from vlm_lens.lens.on_server.affine import Affine
from vlm_lens.lens.on_server.vocabulary import mean_rows

CHUNK = 96  # patches whose scores over the whole vocabulary are held at once
BLOCK = 128  # vocabulary items that `_top` passes over together
MOST_APPEARING_VALUES = 4_000_000  # for one sample, over sites, patches and words
PLACES = ("image", "frame", "tile", "row", "column", "overview")
Spellings = Sequence[Sequence[int]]  # of one word, each as its token ids


class LensReducer(Measuring):
    """`chosen` has the words to follow. Each sums its spellings' probabilities."""

    reduce = "none"
    tokens = "image"

    def __init__(
        self, maps: dict[str, Affine], top: int, chosen: Sequence[Spellings], appearing: int
    ) -> None:
        self.maps = maps
        self.sites = list(maps)
        self.top = top
        self.chosen = chosen
        self.appearing = appearing

    def read_batch(self, x: Float[Tensor, "batch token d_in"], batch: BatchContext) -> Tensor:
        return self.maps[str(batch.site)](batch.pool(x))

    def split(self, readings: dict[str, Any], batch: BatchContext) -> list[Any]:
        device = batch.contexts[0].head.device
        # Taken out one at a time, so that the batch isn't held twice.
        moved = torch.stack([readings.pop(site).to(device) for site in list(readings)], 1)
        own = [moved[item, :, : len(ctx.visual_patches)] for item, ctx in enumerate(batch.contexts)]
        found = on_host([self._likeliest(x, ctx) for x, ctx in zip(own, batch.contexts, strict=True)])
        for fields, x, ctx in zip(found, own, batch.contexts, strict=True):
            if not fields["probability"].isfinite().all():
                raise not_finite(f"The lens's output for {ctx.sample_id}")
            if self.appearing:
                fields.update(self._appearing(fields, x, ctx))
        return found

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        absent = readings.pop("absent")[..., None]
        for name in ("probability", "token_id", "chosen_probability", "appearing_probability"):
            if name in readings:
                readings[name].masked_fill_(absent, -1 if name == "token_id" else torch.nan)
        cells = ctx.visual_patches
        return {**readings, "boxes": cells.boxes, **{name: getattr(cells, name).long() for name in PLACES}}

    def _likeliest(self, moved: Float[Tensor, "site patch d"], ctx: Context) -> dict[str, Tensor]:
        absent = moved.isnan().all(-1)  # no patch of a finer site falls on this token
        moved.masked_fill_(absent[..., None], 1)
        parts = [self._words(_scores(x, ctx)) for x in moved.flatten(0, 1).split(CHUNK)]
        best, token_id, chosen = (
            torch.cat(part).unflatten(0, absent.shape) for part in zip(*parts, strict=True)
        )
        return {"probability": best, "token_id": token_id, "chosen_probability": chosen, "absent": absent}

    def _appearing(
        self, fields: dict[str, Tensor], moved: Float[Tensor, "site patch d"], ctx: Context
    ) -> dict[str, Tensor]:
        """The probability everywhere of the words that are among the likeliest somewhere."""
        absent = fields["absent"]
        most = max(min(self.appearing, MOST_APPEARING_VALUES // absent.numel()), 1)
        ids = _commonest(fields["token_id"][~absent], fields["probability"][~absent])[:most]
        columns = ids.to(moved.device)
        parts = [_softmax(_scores(x, ctx))[0][:, columns] for x in moved.flatten(0, 1).split(CHUNK)]
        return {
            "appearing_id": ids,
            "appearing_probability": torch.cat(parts).unflatten(0, absent.shape).cpu(),
        }

    def _words(self, scores: Float[Tensor, "row vocab"]) -> tuple[Tensor, Tensor, Tensor]:
        # Means are taken before the softmax, in which a rare token could round to zero.
        means = [mean_rows(scores.T, spellings).T for spellings in self.chosen]
        probabilities, total = _softmax(scores)
        sums = [(mean.exp() / total).sum(-1, keepdim=True) for mean in means]
        return *_top(probabilities, self.top), torch.cat([probabilities[:, :0], *sums], dim=1)


def _scores(moved: Float[Tensor, "row d"], ctx: Context) -> Float[Tensor, "row vocab"]:
    """Logits, less the highest. One NaN or overflow makes all of a row's probabilities NaN."""
    scores = ctx.unembed(moved)
    return scores.sub_(scores.amax(-1, keepdim=True))


def _softmax(scores: Float[Tensor, "row vocab"]) -> tuple[Float[Tensor, "row vocab"], Float[Tensor, "row 1"]]:
    """In place, which halves the lens's memory. Also gives the divisor."""
    total = scores.exp_().sum(-1, keepdim=True)
    return scores.div_(total), total


def _top(x: Float[Tensor, "row vocab"], k: int) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
    """`x.topk(k)`, but faster: the k best lie in the k blocks with the highest maxima, or after the last block."""
    blocks = x.shape[1] // BLOCK
    if blocks <= k:
        values, ids = x.topk(min(k, x.shape[1]))
        return values, ids
    every = torch.arange(x.shape[1], device=x.device)
    leading = x.unfold(1, BLOCK, BLOCK).amax(-1).topk(k).indices
    inside = (leading[..., None] * BLOCK + every[:BLOCK]).flatten(1)
    ids = torch.cat([inside, every[blocks * BLOCK :].expand(len(x), -1)], dim=1)
    values, places = x.gather(1, ids).topk(k)
    return values, ids.gather(1, places)


def _commonest(ids: Int[Tensor, "row rank"], probability: Float[Tensor, "row rank"]) -> Int[Tensor, " word"]:
    """Words that come first somewhere, then the runners-up; each by their total probability."""
    words, which = ids.unique(return_inverse=True)
    total = torch.bincount(which.flatten(), probability.flatten().double())
    order: Tensor = words[
        (total + len(ids) * torch.isin(words, ids[:, 0])).argsort(descending=True, stable=True)
    ]
    return order
