"""Counts the bytes of the tensors that some code makes. The count is the same on every run and every device."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """`peak` is the most that was alive at once within the block. A kernel's own workspace isn't seen."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.alive = 0
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:  # or it is a view, or was written in place
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, size: int) -> None:
        self.alive -= size


def _storages(values: Any) -> dict[int, Any]:
    found = [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_sparse]
    return {id(storage): storage for storage in found}
