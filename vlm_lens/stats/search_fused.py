"""`search_bounds.torch_bounds` as one compiled loop for the CPU. It gives the same numbers.

An item's histogram stays in the cache from its first count to its bound. This module never travels.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Float, UInt8
from numpy.typing import NDArray
from torch import Tensor

from vlm_lens.stats.search_bounds import BINS
from vlm_lens.stats.search_labels import Labels


def fused_bounds(
    codes: UInt8[Tensor, "item patch"], labels: Labels, room: int
) -> Float[Tensor, "item concept"]:
    """The bounds, on as many threads as torch uses and as `room` bytes hold histograms for."""
    bounds = labels.total.new_zeros(len(codes), len(labels.total))
    # Unsigned indices spare the loop its checks for negative ones.
    shared = (
        labels.patch.numpy().view(np.uint64),
        labels.concept.numpy().view(np.uint64),
        labels.pixels.numpy(),
        labels.area.numpy(),
        labels.total.clamp(min=1e-300).numpy(),
    )
    threads = max(1, min(torch.get_num_threads(), room // (8 * BINS * (len(labels.total) + 8))))
    # Plain threads: numba's own pool would be a second OpenMP runtime beside torch's.
    with ThreadPoolExecutor(threads) as pool:
        parts = zip(codes.chunk(threads), bounds.chunk(threads), strict=True)
        list(pool.map(lambda part: _compiled(part[0].numpy(), part[1].numpy(), *shared), parts))
    return bounds


def _loop(
    codes: NDArray[np.uint8],
    bounds: NDArray[np.float64],
    patch: NDArray[np.uint64],
    concept: NDArray[np.uint64],
    pixels: NDArray[np.float64],
    area: NDArray[np.float64],
    total: NDArray[np.float64],
) -> None:
    concepts = len(total)
    # Two more rows stand for "above the highest bin". Rows turn into running sums from the top down.
    hit = np.zeros((BINS + 2, concepts))
    fired = np.zeros(BINS + 2)
    for item in range(len(codes)):
        code, bound = codes[item], bounds[item]
        hit[:] = 0.0
        fired[:] = 0.0
        for p in range(len(area)):
            fired[code[p]] += area[p]
        for entry in range(len(patch)):
            hit[code[patch[entry]], concept[entry]] += pixels[entry]
        for b in range(BINS - 1, -1, -1):
            empty = fired[b] == 0.0
            fired[b] += fired[b + 1]
            here, above, sure, sure_area = hit[b], hit[b + 1], hit[b + 2], fired[b + 2]
            for c in range(concepts):
                here[c] += above[c]
            if not empty:
                for c in range(concepts):
                    iou = here[c] / (sure_area - sure[c] + total[c])
                    bound[c] = iou if iou > bound[c] else bound[c]


def _compile() -> Any:
    try:
        return numba.njit(_loop, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(_loop, nogil=True, error_model="numpy")


_compiled = _compile()
