"""What a model costs, in figures that don't depend on the machine."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def cost(model: Any, inputs: dict[str, Any]) -> dict[str, int]:
    """Weights, and the floating-point operations in the matrix products of one forward pass."""
    given = {name: x.to(model.device) for name, x in inputs.items()}
    # torch leaves this one out of its count.
    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        model.eval()(**given, use_cache=False, logits_to_keep=1)
    return {"parameters": model.num_parameters(), "forward_flops": counter.get_total_flops()}


def standard_input(config: Any, tiles: int = 1, text: int = 32) -> dict[str, Any]:
    """Blank tiles and then some text: the same for every paradigm, whatever it was trained on."""
    ids = torch.zeros(1, text, dtype=torch.long)
    tokens = tiles * config.tokens_per_tile
    pixels = torch.zeros(tiles, 3, config.vision_config.image_size, config.vision_config.image_size)
    if config.in_context:
        ids = torch.cat([torch.full((1, tokens), config.image_token_id), ids], 1)
        return {"input_ids": ids, "pixel_values": pixels}
    return {"input_ids": ids, "pixel_values": pixels, "visual_counts": torch.tensor([[tokens]])}


def _attention(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]
