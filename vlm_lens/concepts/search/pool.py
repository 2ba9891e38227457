"""The pool search, for fitting photos that no one job can hold: three passes, and the steps between them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from vlm_lens.concepts.search.on_server import detect
from vlm_lens.concepts.search.on_server.detect import probe_rows
from vlm_lens.concepts.search.on_server.pool import Histograms, Means, Pools
from vlm_lens.concepts.search.on_server.reducers import Group, Key, Tensors
from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.settings import SUPERVISED
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.engine.reducers import Reducer
from vlm_lens.stats.search_pool import pool_detectors

POOL_SIZE = 32
BINS = 128
Labelled = list[tuple[LabelledPhoto, Layout]]
RunPass = Callable[[str, Reducer, Labelled], Any]  # from a pass's name, reducer and photos to its last state


def search_pools(group: Group, fit: Labelled, sampled: int, run: RunPass) -> dict[Key, detect.Frozen]:
    means = run("means", Means(group), fit)
    rows = {arm: probe_rows(sums) for arm, sums in means.items() if arm[2] == SUPERVISED}
    means = {arm: {name: sums[name] for name in ("pixels", "sum")} for arm, sums in means.items()}
    some = sorted(fit, key=lambda pair: pair[0].fingerprint())[:sampled]  # as good as a random draw
    pools = run("pools", Pools(group, means, rows, POOL_SIZE, BINS), some)
    for arm in rows:
        pools[arm]["rows"] = rows[arm][pools[arm]["items"]]
    frozen: dict[Key, detect.Frozen] = {}
    for arm, histograms in run("histograms", Histograms(group, pools), fit).items():
        pool = pools[coarse := (arm[0], arm[1], arm[2], 1)]
        allowed = (
            frozen[coarse]["token"] if arm != coarse and group.candidates(arm) is None else pool["token"]
        )
        frozen[arm] = best_of_pool(pool, histograms, allowed, group.top)
        if coarse in rows:
            frozen[arm]["rows"] = rows[coarse]
    return frozen


def best_of_pool(pool: Tensors, histograms: Tensors, allowed: torch.Tensor, top: int) -> detect.Frozen:
    """Each concept's `top` best among its `allowed` items, padded with -1 and NaN."""
    found = pool_detectors(pool, histograms, top=pool["token"].shape[1])
    kept = (found.top_token >= 0) & (found.top_token[:, :, None] == allowed[:, None]).any(-1)
    order = (~kept).int().argsort(dim=1, stable=True)[:, :top]

    def best(values: torch.Tensor, none: float) -> torch.Tensor:
        chosen = values.masked_fill(~kept, none).gather(1, order)
        return torch.nn.functional.pad(chosen, (0, top - chosen.shape[1]), value=none)

    threshold = best(found.top_threshold, math.nan)[:, 0]
    return {
        "token": best(found.top_token, -1),
        "fit_iou": best(found.top_iou, math.nan),
        "threshold": threshold,
    }
