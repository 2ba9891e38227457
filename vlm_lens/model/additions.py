"""What users put on a model: PEFT's and `torch.compile`'s wrappers, torch hooks and replaced methods.

Nothing here imports peft.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from vlm_lens.errors import UnsupportedModelError

# These act in `PeftModel.forward`, or in place of the modules at our sites.
OUTSIDE_THE_MODEL = ("ADAPTION_PROMPT", "POLY", "SHADOW", "XLORA")
# Their hooks and wrappers move tensors, record outputs or serve training, and change no value.
LIBRARIES = ("torch", "transformers", "accelerate", "peft")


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


def attached_code(model: nn.Module) -> list[str]:
    """Each hook and patch, in words that say where it is."""
    hooks = (*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values())
    found = ["a global torch hook" for _ in hooks]
    modules = dict(model.named_modules())
    for path, module in modules.items():
        where = path or "the whole model"
        if has_hooks(module):
            found.append(f"a torch hook on {where}")
        if is_patched(module, module.forward):
            found.append(f"a patched forward on {where}")
        found += [f"a patched {name} on {where}" for name in _replaced_methods(module)]
    classes = dict.fromkeys(type(module) for module in modules.values())
    return found + [f"a patched {kind.__name__}.forward" for kind in classes if _is_class_patched(kind)]


def has_hooks(module: nn.Module) -> bool:
    forward = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    backward = (*module._backward_pre_hooks.values(), *module._backward_hooks.values())
    return any(_package(hook) not in LIBRARIES for hook in (*forward, *backward))


def is_patched(module: Any, forward: Any) -> bool:
    """Whether `forward` is more than the module's own, compiled or with accelerate's moves around it."""
    if "_orig_mod" in module._modules:  # torch.compile's wrapper
        return False
    while hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "__func__"):
        forward = forward._torchdynamo_orig_callable
    if hasattr(module, "_hf_hook") and isinstance(forward, partial):
        forward = module._old_forward
    own = getattr(forward, "__func__", None) is type(module).forward
    return not own or forward.__self__ is not module


def _replaced_methods(module: nn.Module) -> list[str]:
    """Other than `forward`: a method such as `get_image_features`, or a function such as an activation."""
    expected = (type(module).__module__.partition(".")[0], *LIBRARIES)
    held = {name: value for name, value in vars(module).items() if name != "forward" and name[0] != "_"}
    held = {name: value.func if isinstance(value, partial) else value for name, value in held.items()}
    functions = [name for name, value in held.items() if isinstance(value, FunctionType | MethodType)]
    return [name for name in functions if _package(held[name]) not in expected]


def _is_class_patched(kind: type) -> bool:
    owner = next(parent for parent in kind.__mro__ if "forward" in vars(parent))
    expected = (owner.__module__.partition(".")[0], *LIBRARIES)
    function = vars(owner)["forward"]
    while function is not None and _package(function) in expected:
        function = getattr(function, "__wrapped__", None)
    return function is not None


def _package(function: Any) -> str | None:
    """Where its code was written, whatever `functools.wraps` claims. None for a callable object."""
    name = getattr(function, "__globals__", {}).get("__name__")
    return name and str(name).partition(".")[0]
