"""How the model is shown each photo."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vlm_lens.data.samples import Prompt
from vlm_lens.hooks.placement import parts_of, quantised

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM

ACTIVATIONS = "0.1.0"  # the last release that changed what is stored; raising it orphans every store
SAMPLED_VALUES = 8192  # of each weight, so that norms, biases and gates count whole
# What a config says of its files, and not of what the model computes.
BOOKKEEPING = ("_name_or_path", "_commit_hash", "architectures", "dtype", "transformers_version", "use_cache")


@contextmanager
def processing(model: HookedVLM, settings: Mapping[str, Any]) -> Iterator[None]:
    """Within this block the model's processor is called with these settings."""
    before, model.adapter.processor_kwargs = model.adapter.processor_kwargs, dict(settings)
    try:
        yield
    finally:
        model.adapter.processor_kwargs = before


def view_note(model: HookedVLM) -> str:
    adapter = model.adapter
    if adapter.untiled and all(adapter.processor_kwargs.get(k) == v for k, v in adapter.untiled.items()):
        return "Each photo is shown as one untiled view."
    return "Each photo is shown as the model's processor cuts it, in tiles if it makes them."


def view_key(model: HookedVLM, prompt: Prompt) -> dict[str, Any]:
    """All that a photo's activations depend on. A copy of the weights under another name is the same model."""
    processor = model.processor
    built_with = json.loads(processor.image_processor.to_json_string())
    return {
        "model": [_settings(model.hf_model.config.to_dict()), _weights(model)],
        "dtype": str(model.hf_model.dtype).removeprefix("torch."),
        "prompt": prompt,
        "processor": [built_with | model.adapter.processor_kwargs, processor.chat_template],
        "release": ACTIVATIONS,
    }


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(name): _settings(value) for name, value in config.items() if name not in BOOKKEEPING}


def _weights(model: HookedVLM) -> str:
    """A hash of values from every weight. The model's name stands in for those that are offloaded or remote."""
    hashed, identity = hashlib.sha256(), model.identity
    for name, weight in sorted(model.hf_model.named_parameters()):
        if weight.is_meta:
            hashed.update(f"{name} of {identity['name']} at {identity['revision']}".encode())
            continue
        for part in parts_of(weight):
            step = part.numel() // SAMPLED_VALUES | 1  # odd, or it could stay in a few columns
            hashed.update(part.detach().flatten()[::step].cpu().float().contiguous().numpy().tobytes())
    hashed.update("".join(sorted(quantised(model.hf_model))).encode())  # some round only as they run
    return hashed.hexdigest()
