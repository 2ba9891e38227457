"""A model's processor settings: using others for a while, and comparing with others."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vlm_lens.storage.files import to_json

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM


@contextmanager
def processing(model: HookedVLM, settings: Mapping[str, Any]) -> Iterator[None]:
    """Within this block the model's processor is called with these settings."""
    before = model.adapter.processor_kwargs
    model.adapter.processor_kwargs = dict(settings)
    try:
        yield
    finally:
        model.adapter.processor_kwargs = before


def differing_settings(model: HookedVLM, settings: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """By name, each value under these settings and under the model's own. To name a default changes nothing."""
    differing = {}
    for name in {**settings, **model.adapter.processor_kwargs}:
        pair = [settings.get(name, _default(model.processor, name)), model.adapter.setting(name)]
        theirs, ours = json.loads(to_json(pair))
        if (theirs or None) != (ours or None):  # processors leave a switch that is off as None or False
            differing[name] = (theirs, ours)
    return differing


def _default(processor: Any, name: str) -> Any:
    """From the classes, because `vl.load` builds the model's own settings into its processor."""
    return getattr(type(processor), "images_kwargs", {}).get(
        name, getattr(type(processor.image_processor), name, None)
    )
