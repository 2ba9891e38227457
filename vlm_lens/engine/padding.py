"""Work on a batch's rows and values that never makes the host wait for the device, or does so once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class PaddedIndex:
    """A list of indices for each sample, as one tensor on a device.

    Attributes:
        index: The indices, with 0 where a sample has none or has -1.
        absent: Where that is, or None if nowhere.
        present: The other places, counted through the whole batch.
    """

    def __init__(self, indices: list[Int[Tensor, " _token"]], device: torch.device) -> None:
        padded = pad_sequence(indices, batch_first=True, padding_value=-1)
        self.index: Int[Tensor, "batch token"] = padded.clamp(min=0).to(device)
        self.absent: Bool[Tensor, "batch token"] | None = (
            (padded < 0).to(device) if (padded < 0).any() else None
        )
        self.present: Int[Tensor, " place"] = (padded.flatten() >= 0).nonzero()[:, 0].to(device)

    def blank(self, x: Float[Tensor, "batch token ..."], fill: float = 0) -> Tensor:
        """x with `fill` at the absent places."""
        if self.absent is None:
            return x
        return x.masked_fill(self.absent.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), fill)

    def take(self, x: Float[Tensor, "batch given ..."], fill: float = 0) -> Float[Tensor, "batch token ..."]:
        """Each sample's own rows of x."""
        items = torch.arange(len(x), device=x.device)[:, None]
        return self.blank(x[items, self.index], fill)


def stack_on_one_device(tensors: Iterable[Tensor]) -> Tensor:
    """As `torch.stack`, for the sites of a model that may be spread over several devices."""
    first, *others = tensors
    return torch.stack([first, *(tensor.to(first.device) for tensor in others)])


def on_host(samples: list[dict[Any, Tensor]]) -> list[dict[Any, Tensor]]:
    """Copies on the CPU, made by one transfer for each device and precision."""
    alike: dict[tuple[torch.device, torch.dtype], list[tuple[int, Any]]] = {}
    for item, fields in enumerate(samples):
        for name, value in fields.items():
            alike.setdefault((value.device, value.dtype), []).append((item, name))
    copies = [dict(fields) for fields in samples]
    for places in alike.values():
        values = [samples[item][name] for item, name in places]
        joined = torch.cat([value.reshape(-1) for value in values]).cpu()
        parts = joined.split([value.numel() for value in values])
        for (item, name), value, part in zip(places, values, parts, strict=True):
            copies[item][name] = part.reshape(value.shape).clone()
    return copies
