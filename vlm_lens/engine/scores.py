"""Attention's scores as a site shows them, and what an edit of them does to the weights."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlm_lens.adapters.site import MASKED
from vlm_lens.engine.attention import Attention

Scores = Float[Tensor, "batch head query key"]


def change_from_scores(attention: Attention, feed: Callable[[Scores], Scores | None]) -> Scores | None:
    """Shows the scores to `feed`. If that returns others, this is what they add to the weights.

    The mask is applied again, so that no edit lets a token see padding or what follows it.
    """
    scores = attention.scores().clamp(min=MASKED)
    new = feed(scores.clone())
    if new is None:
        return None
    hidden = scores == MASKED
    return _weights(new.to(scores), hidden) - _weights(scores, hidden)


def _weights(scores: Scores, hidden: Bool[Tensor, "batch head query key"]) -> Scores:
    """A query that is left with no key attends to nothing."""
    lowest = torch.finfo(scores.dtype).min
    hidden = hidden | (scores <= lowest)
    return scores.masked_fill(hidden, lowest).softmax(-1).masked_fill(hidden, 0)
