"""Running out of memory, told as the settings to lower."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vlm_lens.errors import OutOfMemoryError, VLMLensError

# Only CUDA's own allocator has a class for this. The CPU's, MPS, the driver and cuBLAS raise a RuntimeError.
EXHAUSTED = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED|invalid buffer size",
    re.IGNORECASE,
)


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Also torch's own error, so that code which retries with a smaller batch still catches it."""


@contextmanager
def out_of_memory(doing: str, advice: str) -> Iterator[None]:
    """A block or decorator, as in `out_of_memory("probing", "Lower batch_size.")`.

    Where these are nested the outermost speaks, since it knows the call that the user made.
    """
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, TorchOutOfMemoryError) else error
        if cause is None or not is_out_of_memory(cause):
            raise
        # With the allocator's own words, which give the sizes and which accelerate looks for.
        said = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise TorchOutOfMemoryError(f"Out of memory while {doing}. {advice}\n({said})") from cause


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # Our other errors may quote a server that ran out, and have their own advice.
    foreign = isinstance(error, RuntimeError) and not isinstance(error, VLMLensError)
    return foreign and bool(EXHAUSTED.search(str(error)))
