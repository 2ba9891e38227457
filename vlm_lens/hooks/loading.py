"""`vl.load` and `vl.wrap`."""

from __future__ import annotations

import difflib
import os
import warnings
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from vlm_lens.adapters.registry import adapter_for
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.hooks.model import HookedVLM

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code")


def load(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    device_map: Any = None,
    processor_kwargs: dict[str, Any] | None = None,
    untiled: bool = False,
    **kwargs: Any,
) -> HookedVLM:
    """A model by its Hugging Face name or folder, on the GPU if there is one.

    dtype             by default float32 on the CPU and the checkpoint's own on a GPU
    processor_kwargs  settings for the processor, such as {"do_pan_and_scan": True}
    untiled           one view of each photo, whatever the family calls that setting
    kwargs            go to transformers' `from_pretrained`
    """
    name, hub = os.fspath(name), {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
    config = load_config(name, hub)
    adapter = adapter_for(config)  # before any weights are fetched
    settings = {**(adapter.untiled if untiled else {}), **(processor_kwargs or {})}
    processor = AutoProcessor.from_pretrained(name, **hub, **settings)
    settings = call_settings(processor, settings)
    if device_map is None:
        device_map = "auto" if torch.cuda.is_available() else "cpu"
    _check_device(device_map)
    dtype = _dtype(dtype) or (torch.float32 if str(device_map) == "cpu" else "auto")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map=device_map, **kwargs)
    return HookedVLM(model, adapter(model.config, processor, settings))


def wrap(
    hf_model: nn.Module,
    processor: Any,
    *,
    processor_kwargs: dict[str, Any] | None = None,
    untiled: bool = False,
) -> HookedVLM:
    """Hooks a model that you already hold, without changing it."""
    config = getattr(hf_model, "config", None)
    kind = adapter_for(config)
    if not hasattr(processor, "image_processor"):
        raise InputError(f"Expected the model's processor (AutoProcessor), not {type(processor).__name__}.")
    settings = {**(kind.untiled if untiled else {}), **(processor_kwargs or {})}
    adapter = kind(config, processor, call_settings(processor, settings, built_with=False))
    for path in sorted({adapter.head, adapter.final_norm, *(site.module for site in adapter.sites.values())}):
        try:
            hf_model.get_submodule(path)
        except AttributeError:
            raise UnsupportedModelError(
                f"{type(hf_model).__name__} has no module {path}. Load it with AutoModelForImageTextToText, and "
                "merge or unwrap any adapters first."
            ) from None
    if hf_model.training:
        warnings.warn(
            "The model is in training mode, so dropout may blur results. Call .eval().", stacklevel=2
        )
    return HookedVLM(hf_model, adapter)


def load_config(name: str, hub: dict[str, Any]) -> Any:
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UnsupportedModelError(
            f"Can't load the model {name!r}: {reason} Check the name, and for gated weights run `hf auth login`."
        ) from None


def call_settings(processor: Any, settings: dict[str, Any], built_with: bool = True) -> dict[str, Any]:
    """The settings to repeat at each call: some processors' call defaults override what they were built with."""
    parts = [getattr(processor, name, None) for name in ("image_processor", "video_processor")]
    known = {
        key for part in parts for key in getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())
    }
    for key in settings.keys() - known:
        if not (built_with and any(hasattr(owner, key) for owner in (processor, *parts))):
            nearest = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {', '.join(sorted(known))}."
            raise InputError(f"{type(processor).__name__} has no setting {key!r}. {hint}")
    return {key: value for key, value in settings.items() if key in known}


def _check_device(device: Any) -> None:
    if not isinstance(device, str) or device in ("auto", "balanced", "balanced_low_0", "sequential"):
        return
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, NotImplementedError):
        raise InputError(f"There is no device {device!r} here. Use cpu, cuda, cuda:N, mps or auto.") from None


def _dtype(dtype: str | torch.dtype | None) -> Any:
    if (
        isinstance(dtype, str)
        and dtype != "auto"
        and not isinstance(getattr(torch, dtype, None), torch.dtype)
    ):
        raise InputError(f"Unknown dtype {dtype!r}. Use float32, bfloat16, float16 or auto.")
    return dtype
