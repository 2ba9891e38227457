"""What PEFT and `torch.compile` put around a model's modules, and what runs inside. Nothing here imports peft."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from vlm_lens.errors import UnsupportedModelError

# These act in `PeftModel.forward`, or in place of the modules at our sites.
OUTSIDE_THE_MODEL = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")


def unwrap(model: Any) -> Any:
    """The transformers model inside a `PeftModel` or a compiled one. It holds the adapters' layers itself."""
    if "_orig_mod" in getattr(model, "_modules", ()):
        return unwrap(model._orig_mod)
    if any(kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        require_plain_adapters(model)
        return unwrap(model.base_model if "base_model" in model._modules else model.model)
    return model


def require_plain_adapters(model: Any) -> None:
    for config in getattr(model, "peft_config", {}).values():
        require_plain_adapter(config)


def require_plain_adapter(config: Any) -> None:
    """Refuses an adapter that a call of the model inside the `PeftModel` would leave out."""
    kind = "activated LoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
    if config.is_prompt_learning or kind in ("activated LoRA", *OUTSIDE_THE_MODEL):
        raise UnsupportedModelError(
            f"A PEFT adapter of type {kind} works outside the model's own layers, as prompt learning does, so "
            "hooks would measure the model without it. Use an adapter that changes layers, such as LoRA."
        )


def modules_in_force(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules that run, under the paths that they have without wrappers.

    An adapter's layer comes before the layer that it adapts, under the same path.
    """
    module = _inside(module)
    yield path, module
    if is_adapter_layer(module):
        yield from modules_in_force(module.get_submodule("base_layer"), path)
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_in_force(child, f"{path}.{name}" if path else name)


def is_adapter_layer(module: nn.Module) -> bool:
    return "base_layer" in module._modules and hasattr(module, "merged_adapters")


def adapter_parts(layer: Any) -> dict[str, dict[str, Any]]:
    """For each adapter that acts in this layer: its modules, weights and settings, such as LoRA's `scaling`."""
    held = {**vars(layer), **layer._modules}
    tables = {name: table for name, table in held.items() if name[0] != "_" and hasattr(table, "keys")}
    acting = layer.merged_adapters or ([] if layer.disable_adapters else layer.active_adapters)
    found = {}
    for adapter in acting:
        if parts := {name: table[adapter] for name, table in tables.items() if adapter in table}:
            # A merged adapter that is disabled stays in the weights until the next pass takes it out.
            found[adapter] = {**parts, "merged": layer.merged, "disabled": layer.disable_adapters}
    return found


def _inside(module: Any) -> nn.Module:
    held = module._modules
    if "_orig_mod" in held:
        return _inside(held["_orig_mod"])
    if "token_adapter" in held:
        return _inside(held["token_adapter"])
    if "modules_to_save" in held:
        active = [] if module.disable_adapters else module.active_adapters
        copies = [held["modules_to_save"][name] for name in active if name in held["modules_to_save"]]
        return _inside(copies[0] if copies else held["original_module"])
    plain: nn.Module = module
    return plain
