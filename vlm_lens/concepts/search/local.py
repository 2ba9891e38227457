"""The back end for a model whose weights are here: it reads the store, and searches exactly."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.concepts.search.backend import Job, Outcomes
from vlm_lens.concepts.search.layout import make_layout
from vlm_lens.concepts.search.names import OwnNames, own_names
from vlm_lens.concepts.search.on_server import detect
from vlm_lens.concepts.search.on_server.features import Readout, random_head
from vlm_lens.concepts.search.on_server.split import Layout, Split
from vlm_lens.concepts.search.on_server.supervised import probe_rows, probe_sums
from vlm_lens.concepts.search.recording import Recording
from vlm_lens.concepts.settings import OWN_NAME, RANDOM, SHUFFLED, SUPERVISED, Arm
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.engine.head import Head
from vlm_lens.errors import NonFiniteError
from vlm_lens.lens.on_server.vocabulary import mean_rows
from vlm_lens.stats.search import best_detectors
from vlm_lens.storage.atomic import full_disk

if TYPE_CHECKING:
    from vlm_lens.lens.transport import Transport

BLOCK = 2048  # patches that are mapped at once


class LocalBackend:
    search = "exact"

    def __init__(self, job: Job) -> None:
        self.job, self.head = job, job.model.head
        self.concepts, self.top = len(job.data.concepts), 1 + job.settings.runners_up

    def transports(self, methods: Sequence[str]) -> dict[str, Transport]:
        recording = Recording(self.job, methods)
        with self.job.stage("Photos"):
            recording.record()
        with self.job.stage("Transports"):
            return recording.transports()

    def layouts(self) -> tuple[list[Layout], list[Layout]]:
        def layout(photo: LabelledPhoto) -> Layout:
            places = self.job.store.read(photo.fingerprint(), ("boxes", "neighbours"))
            return make_layout(photo, places["boxes"], places["neighbours"], self.concepts, self.job.settings)

        data = self.job.data
        self.fit, self.heldout = list(map(layout, data.fit)), list(map(layout, data.heldout))
        self.splits = {up: Split(self.fit, self.concepts, up) for up in {1, self.job.settings.upsample}}
        return self.fit, self.heldout

    def fill(self, outcomes: Outcomes, transports: Mapping[str, Transport]) -> None:
        groups: dict[tuple[str, str, bool], list[Arm]] = {}  # arms that read the same features
        for arm in outcomes.missing():
            groups.setdefault((arm.site, arm.transport, arm.control == RANDOM), []).append(arm)
        # Groups of one kind cost alike, so dealing them out in this order balances the processes.
        order = [*transports, ""]
        ranked = sorted(groups.items(), key=lambda group: (group[0][2], order.index(group[0][1])))
        mine = self.job.processes.share(ranked)
        with self.job.bar("Searching", sum(len(arms) for _, arms in mine), "search") as bar:
            for (site, name, random), arms in mine:
                readout = None
                if name:
                    head = self._random_head if random else self.head
                    readout = Readout(transports[name][site], transports[name].scoring, head)
                try:
                    self._fill(arms, readout, outcomes)
                except FloatingPointError as error:
                    raise NonFiniteError(f"At {site}: {error}") from None
                bar.update(len(arms))

    def _fill(self, arms: list[Arm], readout: Readout | None, outcomes: Outcomes) -> None:
        site, split = arms[0].site, self.splits[1]
        features = self._fitting_features(site, readout)
        if readout is None:
            rows = probe_rows(probe_sums(features, split.labelled, split.area, self.head.device))
        else:
            rows = readout.rows()
        frozen: dict[Arm, detect.Frozen] = {}
        for arm in arms:
            coarse = arm._replace(upsample=1)
            found = None if arm == coarse else frozen.get(coarse) or outcomes[coarse]
            frozen[arm] = self._choose(arm, features, rows, found)
        del features
        counts: dict[Arm, list[dict[str, Tensor]]] = {arm: [] for arm in arms}
        photos = self._features(site, readout, self.job.data.heldout, self.heldout)
        for x, layout in zip(photos, self.heldout, strict=True):
            for arm in arms:
                counts[arm].append(
                    detect.count(frozen[arm], x, layout, arm.control == SHUFFLED, arm.upsample)
                )
        for arm in arms:
            outcomes[arm] = detect.outcome(frozen[arm], counts[arm])

    def _choose(
        self, arm: Arm, features: Tensor, rows: Tensor, coarse: detect.Frozen | None
    ) -> detect.Frozen:
        split, shuffled, memory = self.splits[arm.upsample], arm.control == SHUFFLED, self.job.memory // 2
        if arm.control == SUPERVISED:
            candidates = torch.arange(self.concepts)[:, None]
        elif arm.control == OWN_NAME:
            candidates = self._names.candidates
            rows = mean_rows(rows, self._names.ids)
        elif coarse is not None:
            candidates = coarse["token"]
        else:
            search = partial(best_detectors, top=self.top, memory=memory, device=self.head.device)
            return detect.search_all(features, rows, split, shuffled, search)
        return detect.search_among(features, rows, candidates, split, shuffled, self.top, memory)

    def _fitting_features(self, site: str, readout: Readout | None) -> Float[Tensor, "patch d"]:
        features, start = None, 0
        for x in self._features(site, readout, self.job.data.fit, self.fit):
            if features is None:
                features = self._room(len(self.splits[1].area), x.shape[1])
            features[start : start + len(x)] = x
            start += len(x)
        assert features is not None
        return features

    def _room(self, patches: int, width: int) -> Float[Tensor, "patch d"]:
        """In half of the memory budget, or else in a file that has no name, so that a kill leaves nothing."""
        if 4 * patches * width <= self.job.memory // 2:
            return torch.empty(patches, width, dtype=torch.float32, device=self.head.device)
        with full_disk(self.job.store.folder), tempfile.TemporaryFile(dir=self.job.store.folder) as file:
            _reserve(file, 4 * patches * width)
            return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(patches, width)))

    def _features(
        self, site: str, readout: Readout | None, photos: Sequence[LabelledPhoto], layouts: list[Layout]
    ) -> Iterator[Float[Tensor, "patch d"]]:
        """One photo's at a time."""
        step = max(1, BLOCK // max(len(layout["cells"]) for layout in layouts))
        for start in range(0, len(photos), step):
            pairs = zip(photos[start : start + step], layouts[start : start + step], strict=True)
            parts = [
                self.job.store.read(p.fingerprint(), [site])[site][layout["cells"]] for p, layout in pairs
            ]
            x = torch.cat(parts).to(self.head.device)
            yield from (x if readout is None else readout.features(x)).split([len(part) for part in parts])

    @cached_property
    def _random_head(self) -> Head:
        return random_head(self.head, self.job.settings.seed)

    @cached_property
    def _names(self) -> OwnNames:
        return own_names(self.job.model, self.job.data.concepts)


def _reserve(file: IO[bytes], size: int) -> None:
    """A write to mapped memory that finds the disk full kills the process, so the room is taken first."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, 2**24):  # macOS and Windows
        file.write(bytes(min(2**24, size - start)))
    file.flush()
