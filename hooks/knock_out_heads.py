"""Silences attention heads. These are plain TransformerLens hooks, which see the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor


def knock_out_heads(heads: dict[int, list[int]]) -> list[tuple[str, Callable[..., Tensor]]]:
    """Zeroes the output of {layer: [head, ...]}. Pass the list as `fwd_hooks`, or to `model.hooks`."""

    def silence(z: Float[Tensor, "batch pos head d_head"], hook: Any) -> Tensor:
        z = z.clone()
        z[:, :, heads[hook.layer()]] = 0
        return z

    return [(f"blocks.{layer}.attn.hook_z", silence) for layer in heads]
