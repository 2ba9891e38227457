"""The mode that a pass runs in: evaluating, uncompiled, and with its weights frozen where gradients are taken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from vlm_lens.errors import InputError


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Without dropout, and without gradient checkpointing, which calls hooks twice and drops the key cache."""
    training = [module for module in model.modules() if module.training]
    if training:
        _require_steady_head(model.get_output_embeddings())
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def uncompiled(model: nn.Module) -> AbstractContextManager[Any]:
    """Compiled code doesn't notice hooks that are added later, so compiled parts run as they were written."""
    if _is_being_compiled():
        raise InputError(
            "This call is inside torch.compile, which would leave out hooks. Call the hooked model uncompiled."
        )
    compiled = any(_is_compiled(module) for module in model.modules())
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()


@contextmanager
def naming_inference_tensors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "Inference tensors cannot be saved for backward" not in str(error):
            raise
        raise InputError(
            "Gradients are being recorded, but the model, the batch or an edit was made under "
            "torch.inference_mode(). Make it under torch.no_grad() instead, or run this under torch.no_grad()."
        ) from None


def _is_being_compiled() -> bool:
    """A function of its own, since torch gives up compiling one that raises, and it then answers False."""
    return torch.compiler.is_compiling()


def _is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def _require_steady_head(head: nn.Module | None) -> None:
    """The lens calls the head between passes, when the model is in its own mode again."""
    parts = head.modules() if head is not None else ()
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in parts):
        raise InputError("The model is in training mode, and its head has dropout. Call model.eval().")


@contextmanager
def frozen(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Without gradients for weights, autograd keeps nothing of what comes before the first site that asks."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad] if enabled else []
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
