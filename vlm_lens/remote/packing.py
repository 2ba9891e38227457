"""Batches made small for the wire."""

from __future__ import annotations

from typing import Any

import pandas as pd
import torch
from torch import Tensor

SMALL = 1024  # elements


def pack(x: Any) -> Any:
    """Normalised pixels still take only 256 values a channel, so they go as bytes and a table of those values.

    This needs no knowledge of any processor, and loses nothing. Other tensors go as they are.
    """
    if not isinstance(x, Tensor):
        return x
    x = x.detach().cpu().contiguous()
    if x.numel() < SMALL or x.dtype not in (torch.float32, torch.int64):
        return x.clone()
    channels = [_indexed(part) for part in (x.unbind(-3) if x.ndim >= 3 and x.shape[-3] == 3 else [x])]
    return {"channels": channels} if all(channels) else x.clone()


def _indexed(x: Tensor) -> tuple[bytes, torch.dtype, torch.Size, Tensor] | None:
    bits = x.flatten().view(torch.int32 if x.is_floating_point() else x.dtype)
    codes, values = (torch.from_numpy(part) for part in pd.factorize(bits.numpy()))
    if len(values) > 2**15:
        return None
    palette, order = values.view(x.dtype).sort()  # so that neighbouring pixels get like codes, and compress
    rank = order.argsort().to(torch.uint8 if len(values) <= 256 else torch.int16)
    steps = rank[codes].reshape(x.shape)
    for axis in range(-min(x.ndim, 2), 0):  # enlarged photos are smooth, so steps compress better than values
        steps = steps.diff(dim=axis, prepend=torch.zeros_like(steps.narrow(axis, 0, 1)))
    # As bytes, which a pickler writes without keeping a copy.
    return steps.numpy().tobytes(), steps.dtype, x.shape, palette
