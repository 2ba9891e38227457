"""A model's inputs, continued by the tokens of a reply. Travels to NDIF."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor


def append_tokens(
    inputs: dict[str, Any], new: Int[Tensor, "batch token"], fill: dict[str, int | None]
) -> dict[str, Any]:
    """The inputs as generation would extend them.

    `fill` has each other input that runs along the sequence, and its value at a new token; None repeats its last.
    """
    longer = {**inputs, "input_ids": torch.cat([inputs["input_ids"], new], 1)}
    for name, value in fill.items():
        if name in inputs:
            tail = inputs[name][:, -1:].repeat_interleave(new.shape[1], 1)
            longer[name] = torch.cat([inputs[name], tail if value is None else tail.fill_(value)], 1)
    if (positions := inputs.get("position_ids")) is not None:
        later = positions[..., -1:] + 1 + torch.arange(new.shape[1])
        longer["position_ids"] = torch.cat([positions, later], -1)
    return longer
