"""The back end for a model on a server: every pass runs there, and no activation comes back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from vlm_lens.concepts.search.backend import Job, Outcomes
from vlm_lens.concepts.search.budget import BINS, POOL_SIZE, Arms, Budget, readings
from vlm_lens.concepts.search.layout import make_layout
from vlm_lens.concepts.search.names import own_names
from vlm_lens.concepts.search.on_server import detect, reducers
from vlm_lens.concepts.search.on_server.reducers import Group, Key, Reading
from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.search.on_server.supervised import probe_rows
from vlm_lens.concepts.settings import SUPERVISED, make_arms
from vlm_lens.concepts.store import Parts, Tensors, digest
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.data.samples import Sample
from vlm_lens.errors import InputError
from vlm_lens.lens import remote as fitting
from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.lens.on_server.records import neighbours, tile_boxes
from vlm_lens.lens.transport import Transport, load_transport
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce
from vlm_lens.remote.estimate import MEASURED, Photos
from vlm_lens.stats.search_pool import pool_detectors
from vlm_lens.storage.files import unless_damaged


class RemoteBackend:
    """`given` are the study's transports by name, or the methods that will be fitted under those names."""

    def __init__(self, job: Job, given: Mapping[str, str | Transport]) -> None:
        if job.processes.count > 1:
            raise InputError("A remote study's work is on the server. Start it as one process.")
        self.job, self.model, self.given = job, job.model, given
        self.photos = {photo.id: photo.fingerprint() for photo in job.data.fit}
        self.folder = job.store.folder / "fits" / digest(self.photos)

    def transports(self, methods: Sequence[str]) -> dict[str, Transport]:
        job, settings, found = self.job, self.job.settings, dict[str, Transport]()
        signatures = [photo.signature() for photo in job.data.fit]
        whole = FitPlan(
            self.model,
            methods,
            job.sites,
            self.photos,
            settings.prompt,
            settings.seed,
            settings.sweeps,
            signatures,
        )
        fitting.require_gradients(whole)
        with job.stage("Transports"):
            for part in fitting.split(whole, self.model.remote):
                for method, transport in self._fitted(whole, part).items():
                    found[method] = found[method].join(transport) if method in found else transport
        self.transports_by_name = {n: found[s] if isinstance(s, str) else s for n, s in self.given.items()}
        return found

    def layouts(self) -> tuple[list[Layout], list[Layout]]:
        job, data = self.job, self.job.data
        self.layout: dict[str, Layout] = {}
        with job.bar("Reading labels", len(data.fit) + len(data.heldout), "photo") as bar:
            for photo in (*data.fit, *data.heldout):
                cells = self.model.adapter.prepare(Sample(photo.image(), job.settings.prompt)).tokens.patches[
                    "visual"
                ]
                cells = cells[cells.used]
                layout = make_layout(
                    photo, tile_boxes(cells), neighbours(cells), len(data.concepts), job.settings
                )
                self.layout[photo.fingerprint() + photo.id] = layout
                bar.update()
        self._choose_search()
        return list(map(self._layout, data.fit)), list(map(self._layout, data.heldout))

    def fill(self, outcomes: Outcomes, transports: Mapping[str, Transport]) -> None:
        missing = set(outcomes.missing())
        unfinished = [arm for arms in readings(outcomes.keys) if missing & set(arms) for arm in arms]
        groups = self.budget.groups(unfinished, self.search == "exact")
        for number, arms in enumerate(groups):
            self.label, group = f"Group {number + 1} of {len(groups)}", self._group(arms, transports)
            with nullcontext():  # the passes' checkpoints, until the outcomes are stored
                if self.search == "exact":
                    exact = reducers.Exact(group, self.budget.search_bytes)
                    frozen = self._pass("search", exact, self.job.data.fit)
                else:
                    frozen = self._search_pools(group, self.budget.sampled)
                self._count(group, arms, frozen, outcomes)

    def _count(
        self, group: Group, arms: list[Arms], frozen: dict[Key, detect.Frozen], outcomes: Outcomes
    ) -> None:
        counts = self._pass("held-out photos", reducers.Counts(group, frozen), self.job.data.heldout)
        for arm in (arm for reading in arms for arm in reading):
            outcomes[arm] = detect.outcome(frozen[arm], counts[arm])

    def _fitted(self, whole: FitPlan, part: FitPlan) -> dict[str, Transport]:
        """Read back from the store, where they are mapped from disk and not held in memory."""
        keys = {method: digest(sites, part.settings[method]) for method, sites in part.methods.items()}
        paths = {method: self.folder / f"{method}-{key}.safetensors" for method, key in keys.items()}
        with unless_damaged():
            return {method: load_transport(path) for method, path in paths.items()}
        gradients = self._gradients(whole)
        with nullcontext():
            sums, label = part.sums(gradients), f"Fitting {len(part.sites)} sites"
            solved = self._reduce(label, sums, self.job.data.fit, False) if sums else None
            for method, transport in part.transports(gradients, solved).items():
                transport.save(paths[method], overwrite=True)
        return {method: load_transport(path) for method, path in paths.items()}

    def _gradients(self, whole: FitPlan) -> Tensors | None:
        if not (sweeps := whole.jacobian()):
            return None
        parts = Parts(
            self.folder / f"gradients-{digest(sweeps.sites, sweeps.sampled, sweeps.sweeps, sweeps.seed)}"
        )
        done = parts.covered()
        if rest := [photo for photo in self.job.data.fit if photo.id not in done]:
            parts.add([photo.id for photo in rest], self._reduce("Taking gradients", sweeps, rest, False))
        return {name: x for state in parts.states() for name, x in state.items()}

    def _choose_search(self) -> None:
        job, data, transports = self.job, self.job.data, self.transports_by_name
        samples = [self._sample(photo, True) for photo in data.fit[:MEASURED]]
        maps = {(site, name): map_bytes(one, site) for name, one in transports.items() for site in one.sites}
        log_probs = any(one.scoring != "logits" for one in transports.values())
        sizes = (
            Photos.measure(self.model.adapter, samples, len(data.fit)),
            len(data.heldout),
            len(data.concepts),
        )
        self.budget = Budget(self.model, self.model.remote, *sizes, maps, log_probs)
        arms = make_arms(job.sites, {name: one.sites for name, one in transports.items()}, job.settings)
        self.search = "exact" if self.budget.is_exact(arms) else "pool"
        sizes_of_pool = {"items": POOL_SIZE, "thresholds": BINS, "photos_for_spread": self.budget.sampled}
        self.pool = sizes_of_pool if self.search == "pool" else None
        job.say(search_note(self.search))

    def _group(self, arms: list[Arms], transports: Mapping[str, Transport]) -> Group:
        def reading(arms: Arms) -> Reading:
            site, name = arms[0][:2]
            keys: list[Key] = [(arm.site, arm.transport, arm.control, arm.upsample) for arm in arms]
            return (
                Reading(keys, transports[name][site], transports[name].scoring)
                if name
                else Reading(keys, None, "")
            )

        names = own_names(self.model, self.job.data.concepts)
        top = 1 + self.job.settings.runners_up
        return Group(list(map(reading, arms)), names.candidates, names.ids, top, self.job.settings.seed)

    def _search_pools(self, group: Group, sampled: int) -> dict[Key, detect.Frozen]:
        fit = self.job.data.fit
        means = self._pass("means", reducers.Means(group), fit)
        rows = {arm: probe_rows(sums) for arm, sums in means.items() if arm[2] == SUPERVISED}
        means = {arm: {name: sums[name] for name in ("pixels", "sum")} for arm, sums in means.items()}
        some = sorted(fit, key=lambda photo: photo.fingerprint())[:sampled]  # as good as a random draw
        pools = self._pass("pools", reducers.Pools(group, means, rows, POOL_SIZE, BINS), some)
        for arm in rows:
            pools[arm]["rows"] = rows[arm][pools[arm]["items"]]
        frozen: dict[Key, detect.Frozen] = {}
        for arm, histograms in self._pass("histograms", reducers.Histograms(group, pools), fit).items():
            pool = pools[coarse := (arm[0], arm[1], arm[2], 1)]
            allowed = (
                frozen[coarse]["token"] if arm != coarse and group.candidates(arm) is None else pool["token"]
            )
            frozen[arm] = best_of_pool(pool, histograms, allowed, group.top)
            if coarse in rows:
                frozen[arm]["rows"] = rows[coarse]
        return frozen

    def _pass(self, name: str, reducer: Any, photos: Sequence[LabelledPhoto]) -> Any:
        return self._reduce(f"{self.label}: {name}", reducer, photos, True)

    def _reduce(self, label: str, reducer: Any, photos: Sequence[LabelledPhoto], labelled: bool) -> Any:
        job, samples = self.job, (self._sample(photo, labelled) for photo in photos)
        options = Options(batch_size=job.batch_size, limit=len(photos), progress=job.talks, label=label)
        return reduce(self.model, samples, {"study": reducer}, options, export=True).states["study"][None]

    def _sample(self, photo: LabelledPhoto, labelled: bool) -> Sample:
        labels = self._layout(photo) if labelled else None
        return Sample(photo.image(), self.job.settings.prompt, id=photo.id, labels=labels)

    def _layout(self, photo: LabelledPhoto) -> Layout:
        return self.layout[photo.fingerprint() + photo.id]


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


def search_note(search: str) -> str:
    if search == "exact":
        return "The search is exact: all the fitting photos fit one job and the server's memory."
    return (
        f"The search is over a pool of {POOL_SIZE} items for each concept, at {BINS} thresholds: the fitting "
        "photos don't fit one job, or their patches the server's memory."
    )
