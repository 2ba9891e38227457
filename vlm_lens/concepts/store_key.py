"""Which store holds a model's activations.

The key of release 0.1.0 only sampled the weights, and saw neither adapters nor hooks.
Such a store is used only if the key matches and the model gives one stored photo's activations again. It then
belongs to that model's present key, and every other model computes its own.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from vlm_lens.concepts.store import Store
from vlm_lens.data.labelled import LabelledData
from vlm_lens.data.samples import Prompt, Sample
from vlm_lens.lens.on_server.records import Records
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.identity import summarise
from vlm_lens.model.placement import parts_of, quantised
from vlm_lens.model.run import reduce
from vlm_lens.model.state import config_settings
from vlm_lens.storage.files import write_text

ACTIVATIONS = "0.1.0"  # the last release that changed what is stored; raising it orphans every store
OWNER = "owner.txt"
SAMPLED_VALUES = 8192
TOLERANCE = 1e-4  # of a site's norm: float32 on another machine, and nothing coarser


def choose_store(root: Path, model: HookedVLM, data: LabelledData, prompt: Prompt) -> Store:
    """The model's store under `root`, which may be an earlier one."""
    store = Store(root, view_key(model, prompt))
    if store.folder.exists() or not root.exists() or not (view := released_view_key(model, prompt)):
        return store
    earlier = Store(root, view)
    owner = earlier.folder / OWNER
    if not owner.exists() and _is_reproduced(earlier, model, data, prompt):
        write_text(owner, store.folder.name)
    return earlier if owner.exists() and owner.read_bytes() == store.folder.name.encode() else store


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


def released_view_key(model: HookedVLM, prompt: Prompt) -> dict[str, Any] | None:
    """The key that the release gave this model. None if the model has what that key couldn't see."""
    if hasattr(model.hf_model, "peft_config") or model.adapter.template_kwargs:
        return None
    built_with = json.loads(model.processor.image_processor.to_json_string())
    return {
        "model": [config_settings(model.hf_model.config.to_dict()), _sample_weights(model)],
        "dtype": str(model.hf_model.dtype).removeprefix("torch."),
        "prompt": prompt,
        "processor": [built_with | model.adapter.processor_kwargs, model.processor.chat_template],
        "release": "0.1.0",
    }


def _sample_weights(model: HookedVLM) -> str:
    hashed = hashlib.sha256()
    for name, weight in sorted(model.hf_model.named_parameters()):
        if weight.is_meta:
            hashed.update(f"{name} of {model.adapter.config.name_or_path} at None".encode())
            continue
        for part in parts_of(weight):
            step = part.numel() // SAMPLED_VALUES | 1
            hashed.update(part.detach().flatten()[::step].cpu().float().contiguous().numpy().tobytes())
    hashed.update("".join(sorted(quantised(model.hf_model))).encode())
    return hashed.hexdigest()


def _is_reproduced(store: Store, model: HookedVLM, data: LabelledData, prompt: Prompt) -> bool:
    """A fitting photo is tried first, since its record reaches the last block. A remote store has no photos."""
    photo = next((photo for photo in (*data.fit, *data.heldout) if store.held(photo.fingerprint())), None)
    if photo is None:
        return False
    stored = {name: x for name, x in store.read(photo.fingerprint()).items() if name in model.sites}
    sample = Sample(photo.image(), id=photo.id)
    run = reduce(model, [sample], {"records": Records(stored)}, Options(prompt=prompt, progress=False))
    ((_, found),) = run.states["records"][None]
    return all(_is_close(found[name], x) for name, x in stored.items())


def _is_close(found: Tensor, stored: Tensor) -> bool:
    if found.shape != stored.shape:
        return False
    return bool((found.nan_to_num() - stored.nan_to_num()).norm() <= TOLERANCE * stored.nan_to_num().norm())
