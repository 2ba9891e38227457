"""`vl.load` and `vl.wrap`."""

from __future__ import annotations

import difflib
import importlib
import inspect
import os
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.registry import adapter_for
from vlm_lens.errors import FileFormatError, InputError, UnsupportedModelError
from vlm_lens.hooks.memory import out_of_memory
from vlm_lens.hooks.model import HookedVLM
from vlm_lens.hooks.remote.settings import LOCAL, Remote, as_remote
from vlm_lens.paradigms import auto  # noqa: F401  (so that the Auto classes know the reference models)

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code")


def load(
    name: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    device_map: Any = None,
    processor_kwargs: dict[str, Any] | None = None,
    untiled: bool = False,
    remote: bool | str | Remote = False,
    **kwargs: Any,
) -> HookedVLM:
    """A model by its Hugging Face name or folder, on the GPU if there is one.

    dtype             by default float32 on the CPU and the checkpoint's own on a GPU
    processor_kwargs  settings for the processor, such as {"do_pan_and_scan": True}
    untiled           one view of each photo, whatever the family calls that setting
    remote            True runs it on NDIF, with no weights here; also a server's address or a `vl.Remote`;
                      "local" loads the weights, and takes the same path through nnsight in this process
    kwargs            go to transformers' `from_pretrained`
    """
    _check_arguments(name, kwargs)
    options = {"trust_remote_code": False, **kwargs}  # or transformers offers to run a folder's code
    name, hub = os.fspath(name), {key: options[key] for key in HUB_OPTIONS if key in options}
    where, config = as_remote(remote), load_config(name, hub)
    adapter = adapter_for(config)  # before any weights are fetched
    settings = {**(adapter.untiled if untiled else {}), **(processor_kwargs or {})}
    processor = AutoProcessor.from_pretrained(name, **hub, **settings)
    settings = call_settings(processor, settings)
    if where and where.host != LOCAL:
        if unused := kwargs.keys() - {*HUB_OPTIONS, "attn_implementation"}:
            raise InputError(f"The server decides how it loads a model. Leave out {min(unused)}.")
        model = _weightless(name, config, hub, kwargs.get("attn_implementation"))
        hooked = _hooked(model, adapter(model.config, processor, settings), where, hub.get("revision"))
        hooked.client.wanted_dtype = getattr(torch, str(_dtype(dtype)).removeprefix("torch."), None)
        return hooked
    if device_map is None:
        device_map = "auto" if torch.cuda.is_available() else "cpu"
    _check_device(device_map)
    dtype = _dtype(dtype) or (torch.float32 if str(device_map) == "cpu" else "auto")
    with out_of_memory("loading the model", "Use dtype='bfloat16', device_map='auto' or remote=True."):
        model = _pretrained(name, {"dtype": dtype, "device_map": device_map, **options})
    return _hooked(model, adapter(model.config, processor, settings), where)


def wrap(
    hf_model: nn.Module,
    processor: Any,
    *,
    processor_kwargs: dict[str, Any] | None = None,
    untiled: bool = False,
    remote: bool | str | Remote = False,
) -> HookedVLM:
    """Hooks a model that you already hold, without changing it. To run on a server, it must be weightless."""
    where, config = as_remote(remote), getattr(hf_model, "config", None)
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
    if where and where.host != LOCAL and hf_model.device != torch.device("meta"):
        raise InputError("A server would run its own weights, not these. Use vl.load(name, remote=True).")
    if hf_model.training:
        warnings.warn(
            "The model is in training mode, so dropout may blur results. Call .eval().", stacklevel=2
        )
    return _hooked(hf_model, adapter, where)


def _check_arguments(name: Any, given: dict[str, Any]) -> None:
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"vl.load takes a name or a folder, not {type(name).__name__}. For a model that you hold, use "
            "vl.wrap(model, processor)."
        )
    if "device" in given:
        raise InputError(f"vl.load has no `device`. Pass device_map={given['device']!r}.")


def _pretrained(name: str, options: dict[str, Any]) -> Any:
    try:
        return AutoModelForImageTextToText.from_pretrained(name, **options)
    except TypeError as error:
        if not (unknown := [key for key in options if f"unexpected keyword argument '{key}'" in str(error)]):
            raise
        nearest = difflib.get_close_matches(unknown[0], inspect.signature(load).parameters, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"Neither vl.load nor transformers knows {unknown[0]!r}.{hint}") from None


def _hooked(
    model: nn.Module, adapter: Adapter, where: Remote | None, revision: str | None = None
) -> HookedVLM:
    if where is None:
        return HookedVLM(model, adapter)
    _import_before_nnsight()
    from vlm_lens.hooks.remote.model import RemoteVLM

    return RemoteVLM(model, adapter, where, revision)


def _import_before_nnsight() -> None:
    """nnsight gives every object a `save` method, after which anyio's socket modules fail to import."""
    with suppress(ImportError, TypeError):
        importlib.import_module("anyio.abc._sockets")
        importlib.import_module("anyio.streams.tls")


def _weightless(name: str, config: Any, hub: dict[str, Any], attention: str | None) -> Any:
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(
            config, attn_implementation=attention, dtype=config.dtype
        )
    with suppress(OSError):  # it names the tokens that end a reply, but not every model has one
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model.eval()


def load_config(name: str, hub: dict[str, Any]) -> Any:
    try:
        return AutoConfig.from_pretrained(name, **hub)
    except FileFormatError:
        raise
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
    } | set(getattr(processor, "call_options", ()))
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
