"""What hooks need of a generation, and where its replies end. Travels to NDIF."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.errors import InputError

# Hooks count on one forward pass for the prompt, then one for each new token, over a growing cache.
STEP_BY_STEP = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "prefill_chunk_size": None,
    "guidance_scale": None,
}


def step_by_step(settings: dict[str, Any]) -> dict[str, Any]:
    for name, needed in STEP_BY_STEP.items():
        if settings.get(name, needed) != needed:
            raise InputError(f"Hooks can't follow a generation with {name}={settings[name]!r}. Leave it out.")
    return {**settings, "num_beams": 1, "use_cache": True, "cache_implementation": None}


def replies(new_ids: Int[Tensor, "batch token"], eos: int | list[int] | None) -> list[Int[Tensor, " token"]]:
    """Each row up to and including its first end-of-text token."""
    ends = torch.isin(
        new_ids, torch.tensor([] if eos is None else eos, dtype=torch.long, device=new_ids.device)
    )
    kept = ends.cumsum(-1) - ends.long() == 0
    return [row[keep] for row, keep in zip(new_ids, kept, strict=True)]
