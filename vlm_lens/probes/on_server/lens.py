"""The likeliest words for each patch, after its transport."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.forward_pass import finite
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

    def read(self, x: Float[Tensor, "token d_in"], ctx: Context) -> Float[Tensor, "patch d"]:
        return self.maps[str(ctx.site)](ctx.pool(x)[0])

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        moved = torch.stack([x.to(ctx.head.device) for x in readings.values()])
        absent = moved.isnan().all(-1).cpu()  # no patch of a finer site falls on this token
        moved.masked_fill_(absent[..., None].to(moved.device), 1)

        def joined(parts: Any, fill: float) -> Tensor:
            return (
                torch.cat(parts)
                .reshape(*absent.shape, parts[0].shape[1])
                .cpu()
                .masked_fill(absent[..., None], fill)
            )

        chunks = moved.flatten(0, 1).split(CHUNK)
        best, token_id, chosen = zip(*[self._words(_scores(x, ctx)) for x in chunks], strict=True)
        fields = {
            "probability": joined(best, torch.nan),
            "token_id": joined(token_id, -1),
            "chosen_probability": joined(chosen, torch.nan),
        }
        if self.appearing:
            most = max(min(self.appearing, MOST_APPEARING_VALUES // absent.numel()), 1)
            ids = _commonest(fields["token_id"][~absent], fields["probability"][~absent])[:most]
            parts = [_softmax(_scores(x, ctx))[0][:, ids.to(x.device)] for x in chunks]
            fields.update(appearing_id=ids, appearing_probability=joined(parts, torch.nan))
        cells = ctx.sample.patches["visual"]
        cells = cells[cells.used]
        return {**fields, "boxes": cells.boxes, **{name: getattr(cells, name).long() for name in PLACES}}

    def _words(self, scores: Float[Tensor, "row vocab"]) -> tuple[Tensor, Tensor, Tensor]:
        # Means are taken before the softmax, in which a rare token could round to zero.
        means = [mean_rows(scores.T, spellings).T for spellings in self.chosen]
        probabilities, total = _softmax(scores)
        sums = [(mean.exp() / total).sum(-1, keepdim=True) for mean in means]
        return *_top(probabilities, self.top), torch.cat([probabilities[:, :0], *sums], dim=1)


def _scores(moved: Float[Tensor, "row d"], ctx: Context) -> Float[Tensor, "row vocab"]:
    """Logits, less the highest."""
    scores = finite(ctx.unembed(moved), f"The lens's output for {ctx.sample_id}")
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
