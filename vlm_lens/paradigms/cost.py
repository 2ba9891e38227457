"""What a model costs, in figures that don't depend on the machine."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def cost(model: Any, inputs: dict[str, Any]) -> dict[str, int]:
    """Weights, and the floating-point operations in the matrix products of one forward pass."""
    given = {
        name: x.to(model.device) for name, x in inputs.items() if name not in ("labels", "logits_to_keep")
    }
    on_cpu = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention
    }  # which torch leaves out
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        model.eval()(**given, use_cache=False, logits_to_keep=1)
    return {"parameters": model.num_parameters(), "forward_flops": counter.get_total_flops()}


def _attention(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]
