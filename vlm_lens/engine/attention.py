"""Attention weights, recomputed only for the queries that are asked for."""

from __future__ import annotations

import torch
from einops import rearrange
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from vlm_lens.errors import SiteError

EVERY = slice(None)


class Attention:
    """What a model gave its attention function. The model itself keeps its fast kernel.

    `mask` is boolean or additive over [batch, 1, query, key], or only marks padding over [batch, key], or is
    absent. In the last two cases `causal` and `window` say what the kernel does by itself.
    """

    def __init__(
        self,
        query: Float[Tensor, "batch head query d_head"],
        key: Float[Tensor, "batch group key d_head"],
        mask: Shaped[Tensor, "..."] | None,
        scale: float | None = None,
        causal: bool = False,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        if mask is not None and not isinstance(mask, Tensor):
            raise SiteError("Can't read this kernel's attention mask. Load with attn_implementation='sdpa'.")
        self.query = query
        self.key = key
        self.mask = mask
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.causal = causal
        self.window = window
        self.softcap = softcap

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.key.shape[2])

    def first(self, count: int) -> Attention:
        """That of the batch's first so many items."""
        mask = None if self.mask is None else self.mask[:count]
        settings = (self.scale, self.causal, self.window, self.softcap)
        return Attention(self.query[:count], self.key[:count], mask, *settings)

    def rows(self, item: int, chosen: Int[Tensor, " query"] | None = None) -> Float[Tensor, "head query key"]:
        """Weights for one item of the batch, in float32: for the chosen queries, or for all."""
        queries = None if chosen is None else chosen[None].to(self.query.device)
        return self.batch_rows(queries, slice(item, item + 1))[0]

    def batch_rows(
        self, chosen: Int[Tensor, "batch query"] | None, items: slice = EVERY
    ) -> Float[Tensor, "batch head query key"]:
        """The same for several items at once, each with its own queries."""
        with torch.autocast(self.query.device.type, enabled=False):
            return self.scores(chosen, items).softmax(-1)

    def scores(
        self, chosen: Int[Tensor, "batch query"] | None = None, items: slice = EVERY
    ) -> Float[Tensor, "batch head query key"]:
        """What `batch_rows` is the softmax of."""
        with torch.autocast(self.query.device.type, enabled=False):
            q = _at_queries(self.query[items], chosen).float()
            k = self.key[items].float()
            # Heads that share their keys go into one product, so the keys are never repeated.
            scores = q.reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT * self.scale
            scores = scores.reshape(*q.shape[:3], -1)
            if self.softcap:
                scores = torch.tanh(scores / self.softcap) * self.softcap
            return self._masked(scores, items, chosen)

    def full(self) -> Float[Tensor, "batch head query key"]:
        return torch.stack([self.rows(item) for item in range(self.shape[0])])

    def _masked(self, scores: Tensor, items: slice, chosen: Tensor | None) -> Tensor:
        lowest = torch.finfo(scores.dtype).min
        (n_items, _, n_queries, n_keys) = self.shape
        if self.mask is not None and self.mask.ndim == 4:
            mask = _at_queries(self.mask.expand(n_items, -1, n_queries, -1)[items, :, :, :n_keys], chosen)
            return scores.masked_fill(~mask, lowest) if mask.dtype == torch.bool else scores + mask.float()
        if self.mask is not None:
            scores = scores.masked_fill(~self.mask[items, None, None, -n_keys:].bool(), lowest)
        if not self.causal or (n_queries == 1 and not self.window):
            return scores
        positions = torch.arange(n_keys, device=scores.device)
        own = positions[None, n_keys - n_queries :] if chosen is None else chosen + n_keys - n_queries
        behind = own[:, None, :, None] - positions
        return scores.masked_fill((behind < 0) | (behind >= (self.window or n_keys)), lowest)


def _at_queries(x: Shaped[Tensor, "batch head given last"], chosen: Tensor | None) -> Tensor:
    return x if chosen is None else x.take_along_dim(chosen[:, None, :, None], 2)


def mix(
    pattern: Float[Tensor, "batch head query key"], value: Float[Tensor, "batch group key d_head"]
) -> Float[Tensor, "batch query head d_head"]:
    """What a pattern, or a change to one, adds to z."""
    with torch.autocast(pattern.device.type, enabled=False):
        grouped = rearrange(pattern.float(), "b (g h) q k -> b g (h q) k", g=value.shape[1])
        return rearrange(grouped @ value.float(), "b g (h q) d -> b q (g h) d", q=pattern.shape[2])
