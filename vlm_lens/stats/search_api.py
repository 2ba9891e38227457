"""The public entry to the exact search: it picks the fastest loop and raises this library's errors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float, Real
from torch import Tensor

from vlm_lens.errors import InputError, NonFiniteError
from vlm_lens.stats.search import search
from vlm_lens.stats.search_exact import Detectors
from vlm_lens.stats.search_labels import float64_device


def best_detectors(
    features: Float[Tensor, "patch d"],
    unembedding: Float[Tensor, "vocab d"],
    labelled: Real[Tensor, "patch concept"],
    area: Real[Tensor, " patch"],
    *,
    top: int = 1,
    missed: Real[Tensor, " concept"] | None = None,
    memory: int | None = None,
    device: torch.device | str | None = None,
    progress: Callable[[int], object] | None = None,
) -> Detectors:
    """For each concept, the item and threshold with the highest IoU, out of all items and thresholds.

    A patch fires where `features @ unembedding[token] >= threshold`. Thresholds lie midway between two
    scores, or at minus infinity, and never split scores that are equal up to rounding. Among equal IoUs
    the lowest token wins, then the highest threshold. A concept on no patch gets token -1 and NaN.

    Args:
        features: One row a patch, in any float type. It is read in blocks, so it may be memory-mapped.
        unembedding: One row a vocabulary item.
        labelled: Each concept's pixels in each patch, dense or sparse.
        area: Each patch's pixels.
        top: How many items to rank for each concept. Runners-up are exact too.
        missed: Each concept's pixels that no patch covers. They stay in the union.
        memory: The most bytes to use beside the inputs: by default 1 GiB, or more if the labels need it.
        device: Where to compute, by default where `features` are.
        progress: Called with the number of items in each finished chunk, as tqdm's `update` is.
    """
    features, unembedding, labelled, area = map(torch.as_tensor, (features, unembedding, labelled, area))
    loops = None
    if float64_device(features.device if device is None else torch.device(device)).type == "cpu":
        from vlm_lens.stats.search_fused import FusedLoops

        loops = FusedLoops()
    try:
        return search(
            features,
            unembedding,
            labelled,
            area,
            top=top,
            missed=None if missed is None else torch.as_tensor(missed),
            memory=memory,
            device=device,
            progress=progress,
            loops=loops,
        )
    except FloatingPointError as error:
        raise NonFiniteError(str(error)) from None
    except ValueError as error:
        raise InputError(str(error)) from None
