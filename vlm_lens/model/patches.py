"""Code that someone has attached to a model: torch hooks, and replaced methods. It may depend on anything."""

from __future__ import annotations

from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

# Their hooks and wrappers move tensors, record outputs or serve training, and change no value.
LIBRARIES = ("torch", "transformers", "accelerate", "peft")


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
