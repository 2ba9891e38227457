"""One job that takes all the fitting photos: it fits maps at a few sites, and searches there as a local study does.

Its memory peaks with the sites' patches and one vocabulary. So the regressions' sums are dropped before a vocabulary
is made, and the real vocabulary before the random one.
"""

from __future__ import annotations

import time
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.concepts.search.on_server.detect import Frozen
from vlm_lens.concepts.search.on_server.heads import copy_head
from vlm_lens.concepts.search.on_server.reducers import Group, Key, Reading, Tensors
from vlm_lens.concepts.search.on_server.split import Split
from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Reducer
from vlm_lens.errors import NonFiniteError
from vlm_lens.lens.on_server.affine import Affine
from vlm_lens.lens.on_server.records import Records
from vlm_lens.lens.on_server.sums import Sums
from vlm_lens.stats.search import search


class FitAndSearch(Reducer):
    """Exports `maps`, as `Sums` does, and frozen `detectors` by arm. Only the supervised probe's keep their rows.

    Args:
        sums: The regressions to solve, or None.
        methods: By name, the method of each transport that `sums` fits. Its maps replace the readings' own.
        memory: Bytes for the search.
        seconds: No further reading is begun once the job has run for this long.
    """

    one_job = True

    def __init__(
        self, group: Group, sums: Sums | None, methods: dict[str, str], memory: int, seconds: float
    ) -> None:
        self.group = group
        self.sums = sums
        self.methods = methods
        self.memory = memory
        self.seconds = seconds
        self.searched = Records(dict.fromkeys(reading.site for reading in group.readings))
        self.sites = {**self.searched.sites, **(sums.sites if sums else {})}

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> Tensor:
        return self.searched.read(x, ctx)

    def update(self, state: Any, readings: Tensors, ctx: Context) -> dict[str, Any]:
        self.group.head = ctx.head
        if state is None:
            state = {"began": time.monotonic(), "layouts": [], "patches": [], "sums": None}
        if self.sums:
            # The first photo takes the vocabulary's covariance, for which a sandbox's own head would keep a copy.
            lends = state["sums"] is None and ctx.head.weight is None
            record = self.sums.records.record(readings, ctx)
            state["sums"] = self.sums.add(state["sums"], record, copy_head(ctx.head) if lends else ctx.head)
        cells = ctx.labels["cells"]
        patches = {site: _narrow(readings[site][cells], ctx.head.dtype) for site in self.searched.pooled}
        state["patches"].append(patches)
        state["layouts"].append(ctx.labels)
        return state  # type: ignore[no-any-return]

    def merge(self, a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        joined = {name: a[name] + b[name] for name in ("layouts", "patches")}
        return {**a, **joined, "sums": self.sums and self.sums.merge(a["sums"], b["sums"])}

    def export(self, state: dict[str, Any]) -> dict[str, Any]:
        group = self.group
        maps = self.sums.export(state.pop("sums")) if self.sums else {}
        patches = {
            site: torch.cat([photo.pop(site) for photo in state["patches"]]) for site in self.searched.pooled
        }
        factors = {1} | {arm[3] for reading in group.readings for arm in reading.arms}
        splits = {up: Split(state["layouts"], group.concepts, up) for up in factors}
        detectors = dict[Key, Frozen]()
        for reading in sorted(group.readings, key=lambda reading: reading.random):
            if detectors and time.monotonic() - state["began"] > self.seconds:
                break
            if reading.random:
                group.heads.pop(False, None)
            try:
                detectors.update(self._search(self._with_map(reading, maps), patches[reading.site], splits))
            except NonFiniteError as error:
                raise NonFiniteError(f"At {reading.site}: {error}") from None
        return {"maps": maps, "detectors": detectors}

    def _with_map(self, reading: Reading, maps: Tensors) -> Reading:
        if reading.affine is None:
            return reading
        method = self.methods.get(reading.arms[0][1])
        fitted = Affine.from_tensors(maps, f"{method}/{reading.site}")
        affine = fitted if fitted.parts else reading.affine
        return Reading(reading.arms, affine.to(self.group.head.device), reading.scoring)

    def _search(
        self, reading: Reading, x: Float[Tensor, "patch width"], splits: dict[int, Split]
    ) -> dict[Key, Frozen]:
        features = self.group.all_features(reading, x)
        found = self.group.choose(reading, features, splits, search, self.memory, {})
        if reading.affine is not None:  # an item's number is enough to find its row again
            for frozen in found.values():
                del frozen["rows"]
        return found


def _narrow(x: Float[Tensor, "patch width"], dtype: torch.dtype) -> Float[Tensor, "patch width"]:
    """In the model's own dtype if that loses nothing, which it does for a mean of several patches."""
    narrowed = x.to(dtype)
    return narrowed if dtype.itemsize < 4 and narrowed.float().equal(x) else x
