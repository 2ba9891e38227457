"""The disk that a local study takes: for its dry run, and for the check before its first forward pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.lens.on_server.records import Records


class Amounts(NamedTuple):
    """Of fitting photos, held-out photos and concepts, and the most visual tokens that a photo has."""

    fit: int
    heldout: int
    concepts: int
    cells: int


def study_bytes(
    plan: FitPlan,
    records: Iterable[tuple[int, Records]],
    amounts: Amounts,
    *,
    swept: int,
    arms: int,
    memory: int,
    processes: int = 1,
) -> int:
    """Records, one site's features, transports and their makings, and outcomes.

    Args:
        records: Each number of photos that must still be run, with what is kept of them.
        swept: How many of those photos take gradients.
    """
    model = plan.model
    d_model = model.adapter.d_model
    widest = max(d_model, *(model.sites[site].width or 0 for site in plan.sites))

    def row_bytes(name: str) -> int:
        if name not in model.sites:
            return 4 * d_model if name == "values" else 80
        site = model.sites[name]
        is_narrow = model.hf_model.dtype == torch.bfloat16 and site.part != "vision"
        return (site.width or d_model) * (2 if is_narrow else 4)

    size = sum(photos * amounts.cells * sum(map(row_bytes, kept.names)) for photos, kept in records)
    if (features := 4 * amounts.fit * amounts.cells * widest) > memory // 2:
        size += features * processes
    # A transport is written to the store and to the output folder, and a checkpoint beside the one it replaces.
    size += 2 * sum(plan.map_bytes(method, site) for method, sites in plan.methods.items() for site in sites)
    size += 2 * processes * max((part.sums_bytes(part.sites) for part in plan.split(memory)), default=0)
    if sweeps := plan.jacobian():
        passes_each = sweeps.sweeps * d_model // amounts.fit + 1
        size += 4 * widest * len(sweeps.sites) * passes_each * swept
    return size + 16 * amounts.heldout * amounts.concepts * arms
