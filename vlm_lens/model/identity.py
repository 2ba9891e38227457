"""What makes a model this model: the one identity that transports, edits, studies, caches and results use.

It answers two questions. Is a number that was computed earlier still this model's? Only if `hash` is equal, and
no code is attached. Does a transport or an edit suit this model? Yes if `difference` finds nothing, and that passes
over the model's name, its precision and any quantisation.
"""

from __future__ import annotations

import json
import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vlm_lens.adapters.base import Adapter
from vlm_lens.model.additions import attached_code
from vlm_lens.model.placement import is_plain, quantised
from vlm_lens.model.state import State, checksums, digest, known_identities, state_of

Identity = dict[str, Any]
SIZES = ("model_type", "d_model", "n_layers", "vocabulary")
EACH_WEIGHT = ("weights", "checksums", "unlisted")  # the fields that only `difference` needs
ROUNDINGS = (torch.bfloat16, torch.float16)
SAMPLED_VALUES = 2

# For each model, by a weight's exact checksum: its entries in those two fields.
_described: WeakKeyDictionary[nn.Module, dict[str, tuple[list[float], list[str]]]] = WeakKeyDictionary()


def identify(model: nn.Module, adapter: Adapter) -> Identity:
    """JSON that names the model as it now is. It reads every weight: see `state.unchanged`.

    Beside the fields of `summarise`, it has two for each weight that is here and isn't quantised: `checksums` of
    it when rounded to bfloat16 and to float16, and in `weights` two of its values, which is all that files of
    release 0.1.0 can be compared by. `unlisted` says that some weights lack them.
    """
    known = known_identities()
    if model not in known:
        known[model] = _identify(model, adapter)
    identity: Identity = known[model]
    return identity


def _identify(model: nn.Module, adapter: Adapter) -> Identity:
    state = state_of(model)
    exact = state.checksums()
    plain = {name: checksum for name, checksum in exact.items() if checksum and is_plain(state.weights[name])}
    known = _described.get(model, {})
    described = {
        checksum: known.get(checksum) or _describe(state.values(name), checksum)
        for name, checksum in plain.items()
    }
    _described[model] = described
    return {
        **_summary(model, adapter, state, exact),
        **({"unlisted": True} if len(plain) < len(exact) or quantised(model) else {}),
        "weights": {name: list(described[checksum][0]) for name, checksum in plain.items()},
        "checksums": {name: list(described[checksum][1]) for name, checksum in plain.items()},
    }


def summarise(model: nn.Module, adapter: Adapter) -> Identity:
    """The identity as results record it: `label`, with the active `adapters`, attached `hooks` and the `hash`."""
    state = state_of(model)
    return _summary(model, adapter, state, state.checksums())


def shortened(identity: Identity) -> Identity:
    """What `summarise` gave for the same model."""
    return {name: value for name, value in identity.items() if name not in EACH_WEIGHT}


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


def difference(made_for: Identity, model: Identity) -> str | None:
    """Why what was made for one model doesn't suit another, or None.

    Hooks that the model has gained since are interventions on it, like edits, and make no difference.
    """
    if reason := field_difference(made_for, model, (*SIZES, "feature_layer")):
        return reason
    if lost := [hook for hook in made_for.get("hooks", ()) if hook not in model.get("hooks", ())]:
        return f"that one had {lost[0]}"
    if reason := _adapter_difference(made_for, model):
        return reason
    if "weights" not in made_for and model["weights"]:  # as a result records it, with one hash of them all
        return None if made_for["hash"] == model["hash"] else "other weights, or another precision or hooks"
    lists_all = all("checksums" in one and "unlisted" not in one for one in (made_for, model))
    if lists_all and (
        unmatched := made_for["weights"].keys() ^ model["weights"].keys()
    ):  # pruned or replaced
        return f"only one of them has the weight {min(unmatched)}"
    if shared := sorted(made_for.get("weights", {}).keys() & model["weights"].keys()):
        changed = next((name for name in shared if not _is_same_weight(made_for, model, name)), None)
        return changed and f"other weights in {changed}"
    # One of the two is on a server.
    known = "revision" if made_for["revision"] and model["revision"] else "name"
    return field_difference(made_for, model, (known,))


def field_difference(a: Identity, b: Identity, fields: tuple[str, ...]) -> str | None:
    for field in fields:
        if field in a and field in b and a[field] != b[field]:
            return f"{field} {a[field]} against {b[field]}"
    return None


def _summary(model: nn.Module, adapter: Adapter, state: State, exact: dict[str, str | None]) -> Identity:
    named = label(adapter)
    elsewhere = [named["name"], named["revision"]] if None in exact.values() else []  # for a server's weights
    hooks = attached_code(model)
    return {
        **named,
        "adapters": [_adapter(model, name, layers) for name, layers in state.adapters.items()],
        "hooks": hooks,
        "hash": digest([state.digest(exact), elsewhere, hooks]),
    }


def _adapter(model: nn.Module, name: str, layers: dict[str, Any]) -> dict[str, Any]:
    config = getattr(model, "peft_config", {}).get(name)
    scales = [layer.get("scaling") for layer in layers.values()]
    return {
        "name": name,
        "base": getattr(config, "base_model_name_or_path", None),
        "base_revision": getattr(config, "revision", None),
        "layers": len(layers),
        "scaling": sorted({scale for scale in scales if isinstance(scale, int | float)}),
        "settings_hash": digest(layers),
    }


def _describe(weight: Tensor | None, exact: str) -> tuple[list[float], list[str]]:
    assert weight is not None
    row = weight.detach()[len(weight) // 2] if weight.ndim > 1 else weight.detach()
    values = row.flatten()[:SAMPLED_VALUES].float().tolist()
    sample = [float(f"{value:.5g}") if math.isfinite(value) else 0.0 for value in values]
    return sample, [exact if weight.dtype == dtype else checksums([weight], dtype)[0] for dtype in ROUNDINGS]


def _adapter_difference(a: Identity, b: Identity) -> str | None:
    if "adapters" not in a and any(".base_layer." in name for name in a["weights"]):
        return "that one had adapter layers, and its file doesn't say whether they were on"
    ours, theirs = (identity.get("adapters", []) for identity in (a, b))
    if [one["settings_hash"] for one in ours] == [one["settings_hash"] for one in theirs]:
        return None
    if ours and theirs:
        return "another adapter, or the same at another scale"
    return f"the adapter {ours[0]['name']!r} is off" if ours else f"the adapter {theirs[0]['name']!r} is on"


def _is_same_weight(a: Identity, b: Identity, name: str) -> bool:
    if "checksums" in a and "checksums" in b:
        # A weight and its copy in half precision are equal once both are rounded to that precision.
        return any(x == y for x, y in zip(a["checksums"][name], b["checksums"][name], strict=True))
    pairs = zip(a["weights"][name], b["weights"][name], strict=True)
    return all(math.isclose(x, y, rel_tol=2**-7, abs_tol=1e-7) for x, y in pairs)  # bfloat16's rounding
