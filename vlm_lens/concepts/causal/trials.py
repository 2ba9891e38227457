"""The causal test's passes through the model, and their cost on a server. Each effect is stored once it is known."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from math import nan
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from vlm_lens.concepts.causal.on_server import AblatePatches, RemoveDirection
from vlm_lens.concepts.causal.questions import (
    DIRECTION,
    MEAN_PHOTOS,
    PATCHES,
    REMOTE_QUESTIONS,
    TESTED,
    Causal,
    Question,
    seeded_order,
)
from vlm_lens.concepts.search.backend import Job
from vlm_lens.concepts.store import Tensors, map_hash
from vlm_lens.data.samples import Sample
from vlm_lens.edits.directions import pulled_back, unit, word_readers
from vlm_lens.edits.making import made
from vlm_lens.edits.recording import record
from vlm_lens.engine.edit import Edit
from vlm_lens.lens.transport import Transport
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.remote.estimate import CODE_BYTES, Photos, StageCost
from vlm_lens.remote.settings import Remote
from vlm_lens.storage.fingerprints import digest


class Variant(NamedTuple):
    """One edited pass. Draw 0 is the detector's own, and later ones are its random controls."""

    site: str
    edit: str
    draw: int

    @property
    def name(self) -> str:
        return f"{self.edit} {self.draw} at {self.site}"


class CausalTest:
    def __init__(self, job: Job, causal: Causal, transport: Transport, questions: list[Question]) -> None:
        self.job = job
        self.causal = causal
        self.transport = transport
        self.questions = questions
        self.model = job.model
        self.store = job.store
        self.seed = job.settings.seed
        self.others = [job.data.fit[at] for at in seeded_order(job.data.fit, self.seed)[:MEAN_PHOTOS]]
        self.source = digest([photo.fingerprint() for photo in self.others])
        self.maps = {site: map_hash(transport, site) for site in causal.sites}

    def measure(self) -> None:
        """Runs what the store lacks. Here a question at a time, so that no pass is spent on a silent detector."""
        job = self.job
        waiting = [question for question in self.questions if self._missing(question)]
        if waiting and job.processes.is_main:
            self._record_means()
        photos = job.processes.share([list(same) for _, same in groupby(waiting, lambda q: q.number)])
        mine = [question for same in photos for question in same]
        size = REMOTE_QUESTIONS if self.model.remote else 1
        with job.bar("Causal test", len(mine), "question") as bar:
            for start in range(0, len(mine), size):
                self._sweep(mine[start : start + size])
                bar.update(len(mine[start : start + size]))

    def trials(self) -> pd.DataFrame:
        """A row for each question, site and edit. Effects are changes in the answer's log-probability."""
        return pd.DataFrame(row for question in self.questions for row in self._trials(question))

    def _trials(self, question: Question) -> Iterator[dict[str, Any]]:
        held = self._held(question)
        draws = range(1 + self.causal.draws)
        found = {one: held[self._key(question, one)].tolist() for one in self._variants(question)}
        for site, detector in question.detectors.items():
            for edit, status in ((PATCHES, detector.status), (DIRECTION, TESTED)):
                own, *controls = (
                    found[Variant(site, edit, n)][1] if status == TESTED else nan for n in draws
                )
                yield {
                    "concept": question.concept,
                    "photo": question.photo.id,
                    "site": site,
                    "edit": edit,
                    "status": status,
                    "fired": len(detector.fired),
                    "baseline": found[Variant(site, DIRECTION, 0)][0],
                    "effect": own,
                    "control": sum(controls) / len(controls),
                }

    def has_thumbnails(self) -> bool:
        """Whether a photo, among the first few, is shown a second time beside the patches that are scored."""
        samples = (Sample(q.photo.image(), self.job.settings.prompt) for q in self.questions[:4])
        return any(self.model.adapter.prepare(one).tokens.patches["visual"].overview.any() for one in samples)

    def _sweep(self, questions: list[Question]) -> None:
        wanted = [self._missing(question) for question in questions]
        variants = list(dict.fromkeys(variant for some in wanted for variant in some))
        samples = [self._sample(*pair) for pair in zip(questions, wanted, strict=True)]
        edits = {variant.name: self._edit(variant) for variant in variants}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "sweep: ")  # the study has its own notes
            result = self.model.sweep(samples, edits, by=(), progress=False)
        effects = result["effect"].transpose("sample", "edit").to_numpy()
        for question, some, baseline, row in zip(
            questions, wanted, result["baseline"].to_numpy(), effects, strict=True
        ):
            found = {self._key(question, v): torch.tensor([baseline, row[variants.index(v)]]) for v in some}
            self.store.write_outcome(self._file(question), self._held(question) | found)

    def _variants(self, question: Question) -> Iterator[Variant]:
        for site, detector in question.detectors.items():
            for edit in (PATCHES, DIRECTION) if detector.status == TESTED else (DIRECTION,):
                yield from (Variant(site, edit, draw) for draw in range(1 + self.causal.draws))

    def _sample(self, question: Question, variants: list[Variant]) -> Sample:
        labels = {
            one.name: self._patches(question, one)
            if one.edit == PATCHES
            else self._directions[one.site][question.detectors[one.site].token]
            for one in variants
        }
        prompt = self.causal.asking(question.concept)
        name = f"{question.photo.id} ({question.concept})"
        return Sample(question.photo.image(), prompt, self.causal.answer, id=name, labels=labels)

    def _patches(self, question: Question, variant: Variant) -> Tensor:
        detector = question.detectors[variant.site]
        if not variant.draw:
            return detector.fired
        key = digest(question.photo.fingerprint(), question.concept, variant.site, variant.draw, self.seed)
        order = torch.randperm(
            len(detector.others), generator=torch.Generator().manual_seed(int(key[:15], 16))
        )
        return detector.others[order[: len(detector.fired)]]

    def _edit(self, variant: Variant) -> Edit:
        change: Any
        if variant.edit == PATCHES:
            change = AblatePatches(variant.name, self._means[variant.site])
        else:
            centre = self.transport[variant.site].parts.get("centre", torch.zeros(())).float()
            seed = int(digest(self.seed, variant.site, variant.draw)[:8], 16) if variant.draw else None
            change = RemoveDirection(variant.name, centre, seed)
        return made(self.model, variant.name, change, [variant.site])

    @cached_property
    def _directions(self) -> dict[str, dict[int, Tensor]]:
        """By site and word, as `vl.edits.project_out` makes them, but from one visit to the weights."""
        ids = sorted({one.token for question in self.questions for one in question.detectors.values()})
        readers = dict(
            zip(ids, word_readers(self.model, ids, self.transport.scoring == "log_probs"), strict=True)
        )
        found: dict[str, dict[int, Tensor]] = {}
        for site in self.causal.sites:
            words = {q.detectors[site].token for q in self.questions if site in q.detectors}
            affine = self.transport[site]
            found[site] = {id: unit(pulled_back(affine, readers[id][None])[0], site) for id in words}
        return found

    @cached_property
    def _means(self) -> Tensors:
        return {site: self.store.read_outcome(self._mean_file(site))["mean"] for site in self.causal.sites}

    def _record_means(self) -> None:
        sites = [s for s in self.causal.sites if not self.store.outcome_path(self._mean_file(s)).exists()]
        if sites:
            samples = (Sample(photo.image(), self.job.settings.prompt, id=photo.id) for photo in self.others)
            options: dict[str, Any] = {"batch_size": self.job.batch_size, "limit": len(self.others)}
            means = record(self.model, samples, sites, pool=1, progress=self.job.talks, **options).mean
            for site in sites:
                self.store.write_outcome(self._mean_file(site), {"mean": means[site]})

    def _mean_file(self, site: str) -> str:
        return digest("mean", self.source, site)

    def _file(self, question: Question) -> str:
        asked = self.causal.asking(question.concept)
        return digest(
            "effects, after the generation prompt", question.photo.fingerprint(), asked, self.causal.answer
        )

    def _key(self, question: Question, variant: Variant) -> str:
        """All that an effect depends on, beyond its file's photo and question."""
        if variant.edit == PATCHES:
            return digest(variant.site, self.source, sorted(self._patches(question, variant).tolist()))
        return digest(variant, self.maps[variant.site], question.detectors[variant.site].token, self.seed)

    def _held(self, question: Question) -> Tensors:
        """By key, the unedited log-probability and its change."""
        file = self._file(question)
        return self.store.read_outcome(file) if self.store.outcome_path(file).exists() else {}

    def _missing(self, question: Question) -> list[Variant]:
        held = self._held(question)
        return [variant for variant in self._variants(question) if self._key(question, variant) not in held]


def causal_stages(
    model: HookedVLM, remote: Remote, causal: Causal, fit: Photos, heldout: int, concepts: int
) -> list[StageCost]:
    """At most: as if every concept counted, and were in enough photos. Each question uploads its photo."""
    vectors = sum(4 * (model.sites[site].width or 0) for site in causal.sites)
    variants = 1 + causal.draws
    questions = concepts * min(causal.photos, heldout)
    asked = fit._replace(bytes_each=fit.bytes_each + vectors)
    words = 4 * concepts * len(causal.sites) * model.adapter.d_model
    stages = [
        fit._replace(number=min(fit.number, MEAN_PHOTOS)).stage("Causal test", remote, 0, 3 * vectors, 0),
        StageCost("Causal test", 1, CODE_BYTES, words, 0),
    ]
    for start in range(0, questions, REMOTE_QUESTIONS):
        some = asked._replace(number=min(REMOTE_QUESTIONS, questions - start))
        stages.append(some.stage("Causal test", remote, 2 * vectors, 0, 0, 8 * variants * len(causal.sites)))
    return stages


def causal_note(causal: Causal, heldout: int, concepts: int) -> str:
    return (
        f"The causal test asks at most {concepts * min(causal.photos, heldout):,} questions, each with one whole "
        f"pass and {2 * (1 + causal.draws) * len(causal.sites)} from an edited site on."
    )
