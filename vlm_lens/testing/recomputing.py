"""Gradients through a whole model, in the memory of one block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from vlm_lens.model.reuse import replaced


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Each block keeps only its input, and runs again in the backward pass, as do the hooks within it."""
    with ExitStack() as stack:
        for block in _blocks(model):
            stack.enter_context(replaced(block, _checkpointed))
        yield


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A hooked pass draws no random numbers, so a block does the same each time.
    options: dict[str, Any] = {"preserve_rng_state": False, "determinism_check": "none"}
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)
