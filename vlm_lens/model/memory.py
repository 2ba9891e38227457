"""Running out of memory, told as the settings to lower."""

from __future__ import annotations

import errno
import re
from contextlib import ContextDecorator

import torch

from vlm_lens.errors import OutOfMemoryError, VLMLensError

# Only CUDA's own allocator has a class for this. The CPU's, MPS, the driver and cuBLAS raise a RuntimeError.
EXHAUSTED = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED|invalid buffer size",
    re.IGNORECASE,
)


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Also torch's own error, so that code which retries with a smaller batch still catches it."""


# A class, since a generator's frame would hold the error in a cycle, and with it the tensors that a retry needs freed.
class out_of_memory(ContextDecorator):
    """A block or decorator, as in `out_of_memory("probing", "Lower batch_size.")`.

    Where these are nested the outermost speaks, since it knows the call that the user made.
    """

    def __init__(self, doing: str, advice: str) -> None:
        self.message = f"Out of memory while {doing}. {advice}"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        cause = error.__cause__ if isinstance(error, TorchOutOfMemoryError) else error
        if cause is not None and is_out_of_memory(cause):
            # With the allocator's own words, which give the sizes and which accelerate looks for.
            said = str(cause).strip().partition("\n")[0] or type(cause).__name__
            raise TorchOutOfMemoryError(f"{self.message}\n({said})") from cause


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # Our other errors may quote a server that ran out, and have their own advice.
    foreign = isinstance(error, RuntimeError) and not isinstance(error, VLMLensError)
    return foreign and bool(EXHAUSTED.search(str(error)))
