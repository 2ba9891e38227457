"""Each photo's one pass through the model into the store, and the transports that are fitted from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import reduce as fold
from time import monotonic
from typing import Any, NamedTuple

import torch

from vlm_lens.concepts.search.backend import Job
from vlm_lens.concepts.settings import make_arms
from vlm_lens.concepts.store import Parts, Tensors, digest
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.data.samples import Sample
from vlm_lens.errors import FileFormatError
from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.lens.on_server.records import Records
from vlm_lens.lens.on_server.sums import Sums
from vlm_lens.lens.transport import Transport, load_transport
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce
from vlm_lens.stats.search.labels import float64_device
from vlm_lens.storage.files import unless_damaged

CHECKPOINT_SECONDS = 900  # between saves of the regressions' sums, which are large


class Pass(NamedTuple):
    photos: Sequence[LabelledPhoto]
    records: Records
    gradients: bool


class Recording:
    def __init__(self, job: Job, methods: Sequence[str]) -> None:
        self.job, self.store, settings = job, job.store, job.settings
        photos = {photo.id: photo.fingerprint() for photo in job.data.fit}
        signatures = [photo.signature() for photo in job.data.fit]
        options = (photos, settings.prompt, settings.seed, settings.sweeps, signatures)
        whole = FitPlan(job.model, methods, job.sites, *options)
        self.folder = self.store.folder / "fits" / digest(photos)
        self.paths = {
            method: self.folder / f"{method}-{digest(sites, whole.settings[method])}.safetensors"
            for method, sites in whole.methods.items()
        }
        self.fitting = FitPlan(
            job.model, [m for m in methods if self._stored(m) is None], job.sites, *options
        )
        self.sweeps = sweeps = self.fitting.jacobian()
        key = sweeps and digest(sweeps.sites, sweeps.sampled, sweeps.sweeps, sweeps.seed)
        self.gradients = Parts(self.folder / f"gradients-{key}")

    def record(self) -> None:
        """Runs the photos that the store lacks. Gradients are taken on the same forward pass."""
        job, passes = self.job, list(self._passes())
        self.store.require_space(self._bytes(passes))
        mine = job.processes.share(passes)
        options = Options(prompt=job.settings.prompt, batch_size=job.batch_size, progress=False)
        with job.bar("Reading photos", sum(len(one.photos) for one in mine), "photo") as bar:
            for photos, records, gradients in mine:
                samples = [Sample(photo.image(), id=photo.id) for photo in photos]
                reducers: dict[str, Any] = {"records": records} | (
                    {"sweeps": self.sweeps} if gradients else {}
                )
                states = reduce(job.model, samples, reducers, options).states
                made = dict(states["records"][None])
                for photo in photos:
                    self.store.write(photo.fingerprint(), made[photo.id])
                if gradients:
                    self.gradients.add([photo.id for photo in photos], states["sweeps"][None])
                bar.update(len(photos))

    def transports(self) -> dict[str, Transport]:
        if self.fitting.methods:
            gradients = {name: x for state in self.gradients.states() for name, x in state.items()}
            groups = list(self._groups(self.fitting.sums(gradients)))
            for sums, parts in groups:
                self._add_up(sums, parts)
            self.job.processes.wait()
            if self.job.processes.is_main:
                solved = {name: x for group in groups for name, x in self._solve(*group).items()}
                for method, transport in self.fitting.transports(gradients, solved).items():
                    transport.save(self.paths[method], overwrite=True)
                for _, parts in groups:
                    parts.remove()
            self.job.processes.wait()
        return {method: load_transport(path) for method, path in self.paths.items()}

    def _groups(self, whole: Sums | None) -> Iterator[tuple[Sums, Parts]]:
        """The regressions, as many sites at a time as fit the memory budget."""
        if whole is None:
            return
        whole.head = head = self.job.model.head
        whole.jacobians = {site: matrix.to(head.device) for site, matrix in whole.jacobians.items()}
        jobs, size = list(whole.jobs.items()), max(1, self.job.memory // self._site_bytes())
        for start in range(0, len(jobs), size):
            sums = copy(whole)
            sums.jobs = dict(jobs[start : start + size])
            key = digest([self.paths[method].name for method in self.fitting.methods], sums.jobs)
            yield sums, Parts(self.folder / f"sums-{key}")

    def _add_up(self, sums: Sums, parts: Parts) -> None:
        done = parts.covered()
        mine = self.job.processes.share([photo for photo in self.job.data.fit if photo.id not in done])
        targets = {*sums.roles.values(), *sums.jacobians}
        names = _names(sums.records) - (set(self.job.sites) - sums.jobs.keys() - targets)
        state: Tensors = {}
        added, since, head = [], monotonic(), self.job.model.head
        with self.job.bar("Fitting transports", len(mine), "photo") as bar:
            for photo in mine:
                state = sums.add(state, self.store.read(photo.fingerprint(), names), head)
                added.append(photo.id)
                if photo is mine[-1] or monotonic() - since > CHECKPOINT_SECONDS:
                    parts.add(added, state)
                    since = monotonic()
                bar.update()

    def _solve(self, sums: Sums, parts: Parts) -> Tensors:
        if len(parts.covered()) != len(self.job.data.fit):
            raise FileFormatError(f"The sums in {parts.folder} lack some photos. Run again to add them.")
        device = float64_device(self.job.model.head.device)
        return sums.export({name: x.to(device) for name, x in fold(sums.merge, parts.states()).items()})

    def _site_bytes(self) -> int:
        """At most, for one site's sums: float64 products with itself and with five targets."""
        return 8 * self._widest() * (self._widest() + 5 * self.job.model.adapter.d_model)

    def _widest(self) -> int:
        model = self.job.model
        return max(model.adapter.d_model, *(model.sites[site].width or 0 for site in self.job.sites))

    def _stored(self, method: str) -> Transport | None:
        with unless_damaged():
            return load_transport(self.paths[method])
        return None

    def _passes(self) -> Iterator[Pass]:
        data, size = self.job.data, self.job.batch_size
        done = self.gradients.covered()
        swept = [photo for photo in data.fit if self.sweeps and photo.id not in done]
        others = [photo for photo in data.fit if not self.sweeps or photo.id in done]
        for photos, records, gradients in (
            (data.heldout, Records(self.job.sites), False),
            (swept, self.fitting.records(), True),
            (others, self.fitting.records(), False),
        ):
            wanted = [
                p for p in photos if gradients or not self.store.held(p.fingerprint()) >= _names(records)
            ]
            yield from (
                Pass(wanted[at : at + size], records, gradients) for at in range(0, len(wanted), size)
            )

    def _bytes(self, passes: list[Pass]) -> int:
        """What is still to be written: records, one site's features, transports and their makings, outcomes."""
        model, data = self.job.model, self.job.data
        d_model, wide = model.adapter.d_model, model.hf_model.dtype != torch.bfloat16
        samples = [Sample(photo.image(), self.job.settings.prompt) for photo in data.fit[:4]]
        cells = max(int(model.adapter.prepare(one).tokens.patches["visual"].used.sum()) for one in samples)

        def row(name: str) -> int:
            if name not in model.sites:
                return 4 * d_model if name == "values" else 80
            site = model.sites[name]
            return (site.width or d_model) * (4 if wide or site.part == "vision" else 2)

        records = sum(len(one.photos) * cells * sum(map(row, _names(one.records))) for one in passes)
        features, processes = 4 * len(data.fit) * cells * self._widest(), self.job.processes.count
        mapped = features * processes if features > self.job.memory // 2 else 0
        fitted = [sites for method, sites in self.fitting.methods.items() if method != "identity"]
        # A transport is written to the store and to the output folder.
        transports = 2 * sum(map(len, fitted)) * 4 * d_model * self._widest()
        sums = (max(map(len, fitted), default=0) + 1) * self._site_bytes() * processes
        gradients = 0
        if self.sweeps:
            passes_each = self.sweeps.sweeps * d_model // len(data.fit) + 1
            swept = sum(len(one.photos) for one in passes if one.gradients)
            gradients = 4 * self._widest() * len(self.sweeps.sites) * passes_each * swept
        arms = len(make_arms(self.job.sites, dict.fromkeys(self.paths, self.job.sites), self.job.settings))
        outcomes = 16 * len(data.heldout) * len(data.concepts) * arms
        return records + mapped + transports + sums + gradients + outcomes


def _names(records: Records) -> set[str]:
    return {*records.pooled, "boxes", "neighbours", "lots", *(["values"] if records.values else [])}
