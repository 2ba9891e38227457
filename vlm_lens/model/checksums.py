"""Checksums of every bit of many tensors, at the speed of reading them once where they lie."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cache

import torch
from jaxtyping import Int64
from torch import Tensor

from vlm_lens.model.placement import parts_of

# Words are summed in this many lanes. It is prime, so that rows or columns that change places change lanes.
LANES = 8191
CHUNK = 8 * LANES * 512  # values that are rounded at a time, which bounds the memory that is needed


def checksums(tensors: Iterable[Tensor], rounded_to: torch.dtype | None = None) -> list[str]:
    """One for each tensor. The sums are of integers, so they are the same on every device.

    Args:
        tensors: Any tensors that hold values, quantised ones too.
        rounded_to: A dtype to which floats are rounded first.
    """
    shapes = []
    sums = []
    for tensor in tensors:
        shapes.append(list(tensor.shape))
        sums.append([_sum(chunk, rounded_to) for part in parts_of(tensor) for chunk in _chunks(part)])
    values = iter(_read_back([total for totals in sums for total in totals]))
    texts = [str([shape, [next(values) for _ in totals]]) for shape, totals in zip(shapes, sums, strict=True)]
    return [hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts]


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    plain = tensor.detach().as_subclass(Tensor)
    return torch.split(plain.reshape(-1).contiguous(), CHUNK)


def _sum(chunk: Tensor, rounded_to: torch.dtype | None) -> Int64[Tensor, ""]:
    if rounded_to is not None and chunk.is_floating_point():
        chunk = chunk.to(rounded_to)
    # A processor reads eight rows at a time twice as fast as all of them at once.
    words = _fold(_words(chunk), rows=8)
    words = _fold(words, rows=len(words) // LANES)
    # Without the shift, two changes of a word's top bit, which is a float's sign, would cancel.
    return ((words ^ (words >> 32)) * _multipliers(words.device)[: len(words)]).sum()


def _fold(words: Int64[Tensor, " word"], rows: int) -> Int64[Tensor, " fewer"]:
    """Sums each `rows` rows of lanes into one. What is left over follows as it is."""
    if rows < 2 or len(words) < rows * LANES:
        return words
    whole = len(words) - len(words) % (rows * LANES)
    return torch.cat([words[:whole].view(-1, rows, LANES).sum(1).flatten(), words[whole:]])


def _words(chunk: Tensor) -> Int64[Tensor, " word"]:
    if not len(chunk):
        return chunk.long()
    data = chunk.view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.int64)


@cache
def _multipliers(device: torch.device) -> Int64[Tensor, " lane"]:
    """Odd numbers without a pattern, which no release of torch can change."""
    noise = bytearray(hashlib.shake_256(b"vlm_lens").digest(16 * LANES))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)


def _read_back(sums: list[Tensor]) -> list[int]:
    """Waits for each device only once."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for total in sums:
        by_device.setdefault(total.device, []).append(total)
    values = {device: iter(torch.stack(totals).tolist()) for device, totals in by_device.items()}
    return [next(values[total.device]) for total in sums]
