"""The back end for a model on a server: every pass runs there, and no activation comes back."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from vlm_lens.concepts.search.backend import Backend, Outcomes
from vlm_lens.concepts.search.budget import BINS, POOL_SIZE, Budget
from vlm_lens.concepts.search.on_server import detect, reducers
from vlm_lens.concepts.search.on_server.detect import probe_rows
from vlm_lens.concepts.search.on_server.reducers import Group, Key
from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.settings import SUPERVISED, readings
from vlm_lens.concepts.store import Tensors
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.engine.reducers import Reducer
from vlm_lens.lens.on_server.records import neighbours, tile_boxes
from vlm_lens.lens.transport import Transport
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce
from vlm_lens.remote.estimate import MEASURED, Photos
from vlm_lens.stats.search_pool import pool_detectors
from vlm_lens.storage.checkpoints import Checkpoints
from vlm_lens.storage.fingerprints import fingerprint

Labelled = list[tuple[LabelledPhoto, Layout]]
RunPass = Callable[[str, Reducer, Labelled], Any]  # from a pass's name, reducer and photos to its last state


class RemoteBackend(Backend):
    def places(self, photo: LabelledPhoto) -> tuple[Tensor, Tensor]:
        cells = self.model.adapter.prepare(self.job.sample(photo)).tokens.patches["visual"]
        cells = cells[cells.used]
        return tile_boxes(cells), neighbours(cells)

    @cached_property
    def pool(self) -> dict[str, int] | None:
        if self.budget.is_exact(self.arms):
            return None
        return {"items": POOL_SIZE, "thresholds": BINS, "photos_for_spread": self.budget.sampled}

    @cached_property
    def budget(self) -> Budget:
        assert self.model.remote
        data = self.job.data
        transports = self.transports
        samples = list(map(self.job.sample, data.fit[:MEASURED], self.layouts[0]))
        return Budget(
            self.model,
            self.model.remote,
            fit=Photos.measure(self.model.adapter, samples, len(data.fit)),
            heldout=len(data.heldout),
            concepts=len(data.concepts),
            maps={
                (site, name): map_bytes(one, site) for name, one in transports.items() for site in one.sites
            },
            log_probs=any(one.scoring != "logits" for one in transports.values()),
        )

    def fill(self, outcomes: Outcomes) -> None:
        self.job.say(search_note(exact=not self.pool))
        fit = list(zip(self.job.data.fit, self.layouts[0], strict=True))
        heldout = list(zip(self.job.data.heldout, self.layouts[1], strict=True))
        missing = set(outcomes.missing())
        unfinished = [arm for arms in readings(outcomes.keys) if missing & set(arms) for arm in arms]
        groups = self.budget.groups(unfinished, exact=not self.pool)
        for number, arms in enumerate(groups, 1):
            group = self.group(arms)
            keys = {arm: outcomes.keys[arm] for same in arms for arm in same}
            kept = Checkpoints(self.job.store.folder / "searches" / fingerprint(list(keys.values())))
            run = partial(self._run_pass, kept, f"Group {number} of {len(groups)}")
            if self.pool:
                frozen = search_pools(group, fit, self.budget.sampled, run)
            else:
                frozen = run("search", reducers.Exact(group, self.budget.search_bytes), fit)
            counts = run("held-out photos", reducers.Counts(group, frozen), heldout)
            for arm in keys:
                outcomes[arm] = detect.outcome(frozen[arm], counts[arm])
            kept.remove()

    def _run_pass(self, kept: Checkpoints, label: str, name: str, reducer: Reducer, photos: Labelled) -> Any:
        job = self.job
        samples = starmap(job.sample, photos)
        options = Options(
            batch_size=job.batch_size, limit=len(photos), progress=job.talks, label=f"{label}: {name}"
        )
        run = reduce(self.model, samples, {"study": reducer}, options, export=True, checkpoints=kept.folder)
        return run.states["study"][None]


def search_pools(group: Group, fit: Labelled, sampled: int, run: RunPass) -> dict[Key, detect.Frozen]:
    means = run("means", reducers.Means(group), fit)
    rows = {arm: probe_rows(sums) for arm, sums in means.items() if arm[2] == SUPERVISED}
    means = {arm: {name: sums[name] for name in ("pixels", "sum")} for arm, sums in means.items()}
    some = sorted(fit, key=lambda pair: pair[0].fingerprint())[:sampled]  # as good as a random draw
    pools = run("pools", reducers.Pools(group, means, rows, POOL_SIZE, BINS), some)
    for arm in rows:
        pools[arm]["rows"] = rows[arm][pools[arm]["items"]]
    frozen: dict[Key, detect.Frozen] = {}
    for arm, histograms in run("histograms", reducers.Histograms(group, pools), fit).items():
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


def map_bytes(transport: Transport, site: str) -> int:
    return sum(part.nbytes for part in transport[site].parts.values())


def search_note(exact: bool) -> str:
    if exact:
        return "The search is exact: all the fitting photos fit one job and the server's memory."
    return (
        f"The search is over a pool of {POOL_SIZE} items for each concept, at {BINS} thresholds: the fitting "
        "photos don't fit one job, or their patches the server's memory."
    )
