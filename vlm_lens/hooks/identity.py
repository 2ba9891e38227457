"""What makes a model this model, for stored files to be checked against."""

from __future__ import annotations

import json
import math
from typing import Any

from torch import nn

from vlm_lens.adapters.base import Adapter
from vlm_lens.hooks.placement import is_plain

Identity = dict[str, Any]
SAMPLED_VALUES = 2


def identify(model: nn.Module, adapter: Adapter) -> Identity:
    """JSON that names the model. `weights` samples each weight, and is empty where they aren't held."""
    return {**label(adapter), "weights": _sample_weights(model)}


def label(adapter: Adapter) -> Identity:
    """The part that the config gives, which costs nothing."""
    config = adapter.config
    return {
        "name": config.name_or_path or f"unnamed {config.model_type}",
        "revision": getattr(config, "_commit_hash", None),
        "model_type": config.model_type,
        "d_model": adapter.d_model,
        "n_layers": adapter.n_layers,
        "vocabulary": adapter.text_config.vocab_size,
        "feature_layer": json.dumps(getattr(config, "vision_feature_layer", None)),
    }


def difference(a: Identity, b: Identity) -> str | None:
    """How two identities differ, or None. A copy under another name or in another dtype is the same model."""
    for field in ("model_type", "d_model", "n_layers", "vocabulary", "feature_layer"):
        if field in a and field in b and a[field] != b[field]:
            return f"{field} {a[field]} against {b[field]}"
    shared = a["weights"].keys() & b["weights"].keys()
    for name in sorted(shared):
        pairs = zip(a["weights"][name], b["weights"][name], strict=True)
        if not all(math.isclose(x, y, rel_tol=2**-7, abs_tol=1e-7) for x, y in pairs):  # bfloat16's rounding
            return f"other weights in {name}"
    if shared:
        return None
    if a["revision"] and b["revision"]:
        return None if a["revision"] == b["revision"] else f"revision {a['revision']} against {b['revision']}"
    return None if a["name"] == b["name"] else f"name {a['name']} against {b['name']}"


def _sample_weights(model: nn.Module) -> dict[str, list[float]]:
    sampled = {}
    for name, weight in model.named_parameters():
        if is_plain(weight) and not weight.is_meta:  # not quantised or offloaded
            row = weight.detach()[len(weight) // 2] if weight.ndim > 1 else weight.detach()
            values = row.flatten()[:SAMPLED_VALUES].float().tolist()
            sampled[name] = [float(f"{value:.5g}") if math.isfinite(value) else 0.0 for value in values]
    return sampled
