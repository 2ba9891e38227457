"""A transported patch's scores as one matrix product, which is what the detector search takes.

`search_features(...) @ search_rows(...).T` is the logits before any soft cap, or their log-softmax.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.head import Head


def search_features(
    head: Head, mapped: Float[Tensor, "patch d"], scoring: str
) -> Float[Tensor, "patch feature"]:
    with torch.no_grad(), torch.autocast(head.device.type, enabled=False):
        normed = head.normalise(mapped)
        if scoring == "logits":
            return normed
        chunks = normed.to(head.device, head.dtype).split(256)
        totals = torch.cat([head.project(chunk).float().logsumexp(-1) for chunk in chunks])
    return torch.cat([normed, -totals.to(normed.device)[:, None]], dim=1)


def search_rows(head: Head, scoring: str) -> Float[Tensor, "vocab feature"]:
    rows = head.rows()
    return rows if scoring == "logits" else torch.cat([rows, rows.new_ones(len(rows), 1)], dim=1)


def mean_rows(
    rows: Float[Tensor, "vocab d"], spellings: Sequence[Sequence[int]]
) -> Float[Tensor, "spelling d"]:
    """A row for each list of token ids, whose score is the mean of those tokens' scores."""
    return torch.stack([rows[list(ids)].float().mean(0) for ids in spellings])
