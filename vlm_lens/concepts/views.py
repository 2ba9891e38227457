"""How the model is shown each photo."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vlm_lens.data.samples import Prompt
from vlm_lens.model.identity import summarise

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM

ACTIVATIONS = "0.1.0"  # the last release that changed what is stored; raising it orphans every store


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
    adapter = model.adapter
    built_with = json.loads(model.processor.image_processor.to_json_string())
    return {
        "model": summarise(model.hf_model, adapter)["hash"],
        "dtype": str(model.hf_model.dtype).removeprefix("torch."),
        "prompt": prompt,
        "processor": [built_with | adapter.processor_kwargs, adapter.chat_template, adapter.template_kwargs],
        "release": ACTIVATIONS,
    }
