"""The search's inner loops, compiled for the CPU. They give the same numbers as `TorchLoops`.

Histograms stay in the cache from their first count to their bound. Only `best_detectors` uses
these, so no server needs numba.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from numpy.typing import NDArray
from torch import Tensor

from vlm_lens.stats.search.labels import Labels
from vlm_lens.stats.search.loops import BINS, TorchLoops

# Items are taken this many at a time, side by side, so that running sums over bins use vector registers.
LANES = 16


class FusedLoops(TorchLoops):
    def quantise(
        self, scores: Float[Tensor, "item block"], offset: Float[Tensor, "item 1"], codes: Tensor, start: int
    ) -> None:
        _quantise(scores.numpy(), offset.numpy(), codes.numpy(), start)

    def bounds(self, codes: UInt8[Tensor, "item patch"], labels: Labels, room: int) -> Tensor:
        bounds = labels.total.new_empty(len(codes), len(labels.total))
        shared = (
            np.array(labels.starts),
            labels.patch.numpy().view(np.uint64),  # unsigned indices need no check for negative ones
            labels.pixels.numpy(),
            labels.area.numpy(),
            labels.total.clamp(min=1e-300).numpy(),
        )
        threads = max(1, min(torch.get_num_threads(), room // (LANES * (len(labels.area) + 24 * BINS))))
        # Plain threads: numba's own pool would be a second OpenMP runtime beside torch's.
        with ThreadPoolExecutor(threads) as pool:
            parts = zip(codes.chunk(threads), bounds.chunk(threads), strict=True)
            list(pool.map(lambda part: _bounds(part[0].numpy(), part[1].numpy(), *shared), parts))
        return bounds

    def descending(self, scores: Float[Tensor, " patch"]) -> Int[Tensor, " patch"]:
        # NumPy's sort is vectorised, and several times faster than torch's on the CPU.
        return torch.from_numpy(np.argsort(scores.neg().numpy()))


def _compiled(function: Callable[..., None]) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(function, nogil=True, error_model="numpy")


@_compiled
def _quantise(scores: NDArray[Any], offset: NDArray[Any], codes: NDArray[np.uint8], start: int) -> None:
    for item in range(len(scores)):
        score = scores[item]
        code = codes[item, start:]
        shift = offset[item, 0]
        for p in range(len(score)):
            code[p] = np.int32(min(max(score[p] + shift, np.float32(0)), np.float32(BINS - 1)))


@_compiled
def _bounds(
    codes: NDArray[np.uint8],
    bounds: NDArray[np.float64],
    starts: NDArray[np.int64],
    patch: NDArray[np.uint64],
    pixels: NDArray[np.float64],
    area: NDArray[np.float64],
    total: NDArray[np.float64],
) -> None:
    # Flat [2 + depth, lane] tables. Depth 0 is the highest bin, and the two rows above it stay empty.
    size = (BINS + 2) * LANES
    above = 2 * LANES
    fired = np.zeros(size)
    hit = np.zeros(size)
    best = np.zeros(size)
    fired_at = fired[above:].reshape(BINS, LANES)
    hit_at = hit[above:].reshape(BINS, LANES)
    depth = np.zeros((len(area), LANES), np.uint8)
    for first in range(0, len(codes), LANES):
        items = min(LANES, len(codes) - first)
        fired[:] = 0.0
        for lane in range(items):
            code = codes[first + lane]
            for p in range(len(area)):
                depth[p, lane] = BINS - 1 - code[p]
        for p in range(len(area)):
            weight = area[p]
            for lane in range(LANES):
                fired_at[depth[p, lane], lane] += weight
        for i in range(BINS * LANES):
            fired[i + above] += fired[i + LANES]

        for concept in range(len(total)):
            hit[:] = 0.0
            patches = patch[starts[concept] : starts[concept + 1]]
            weights = pixels[starts[concept] : starts[concept + 1]]
            for entry in range(len(patches)):
                p = patches[entry]
                weight = weights[entry]
                for lane in range(LANES):
                    hit_at[depth[p, lane], lane] += weight
            whole = total[concept]
            for i in range(BINS * LANES):
                hit[i + above] += hit[i + LANES]
            for i in range(BINS * LANES):
                iou = hit[i + above] / (fired[i] - hit[i] + whole)
                so_far = best[i + LANES]
                best[i + above] = iou if iou > so_far else so_far
            for lane in range(items):
                bounds[first + lane, concept] = best[size - LANES + lane]
