"""The causal test's design: its settings, and which photos are asked about which concepts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.adapters.sites import listed
from vlm_lens.concepts.search.names import spoken
from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.store import Tensors
from vlm_lens.data.labelled import LabelledData, LabelledPhoto
from vlm_lens.errors import InputError, SiteError
from vlm_lens.storage.fingerprints import digest

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM

PATCHES = "patches"
DIRECTION = "direction"
TESTED = "tested"
SILENT = "silent"
CROWDED = "crowded"
MEAN_PHOTOS = 32  # fitting photos whose mean token replaces ablated ones
REMOTE_QUESTIONS = 256  # in one sweep, which the runner cuts into jobs and resumes by itself


@dataclass(frozen=True)
class Causal:
    """`vl.dissect` takes these with "causal_" before each name."""

    sites: Any = None
    photos: int = 8
    draws: int = 1
    question: str = "Is there any {concept} in the picture? Answer yes or no."
    answer: str = "Yes"

    def __post_init__(self) -> None:
        for name in ("photos", "draws"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InputError(f"causal_{name} must be a whole number, 1 or more, not {value!r}.")
        if not isinstance(self.question, str) or "{concept}" not in self.question:
            raise InputError(f"causal_question needs {{concept}} in it, as in {Causal.question!r}.")
        if not isinstance(self.answer, str) or not self.answer.strip():
            raise InputError(f"causal_answer is the model's word for yes, not {self.answer!r}.")

    def at(self, model: HookedVLM, studied: Sequence[str]) -> Causal:
        """With its sites by name. `studied` are the main transport's. The tower's are dear, so they must be named."""
        if self.sites is None:
            sites = [site for site in model.sites.select(list(studied)) if site.writable]
            sites = [site for site in sites if site.part != "vision"] or sites
        else:
            sites = [site for site in model.sites.select(self.sites) if site.name in studied]
            named = [self.sites] if isinstance(self.sites, str) or callable(self.sites) else self.sites
            for one in named:
                if not any(site.name in studied for site in model.sites.select(one)):
                    raise SiteError(
                        f"The main transport has no detectors at {one}. Choose causal sites among {listed(studied)}."
                    )
        if not sites or not all(site.writable for site in sites):
            fixed = next((site.name for site in sites if not site.writable), studied[0])
            raise SiteError(f"{fixed} can't be written, so it has no causal test. Choose other sites.")
        return replace(self, sites=[site.name for site in sites])

    def asking(self, concept: str) -> str:
        return self.question.replace("{concept}", spoken(concept))


def causal_settings(causal: bool, given: Mapping[str, Any]) -> tuple[Causal | None, dict[str, Any]]:
    """The test's settings, if it is asked for, and the study's own."""
    if not isinstance(causal, bool):
        raise InputError(f"causal is True or False, not {causal!r:.60}. Name sites with causal_sites.")
    known = [f"causal_{field.name}" for field in fields(Causal)]
    own = {name: value for name, value in given.items() if name.startswith("causal_")}
    if unknown := own.keys() - known:
        raise InputError(f"dissect has no setting {min(unknown)!r}. The causal test has {', '.join(known)}.")
    chosen = {name.removeprefix("causal_"): value for name, value in own.items() if value is not None}
    if chosen and not causal:
        raise InputError(f"causal_{min(chosen)} is for the causal test. Add --causal (causal=True).")
    return Causal(**chosen) if causal else None, {k: v for k, v in given.items() if k not in own}


class Detector(NamedTuple):
    """One site's detector on one photo. `fired` and `others` number the photo's visual tokens."""

    token: int
    fired: Int[Tensor, " fired"]
    others: Int[Tensor, " other"]

    @property
    def status(self) -> str:
        """Without as many other patches, there is no control."""
        return SILENT if not len(self.fired) else CROWDED if len(self.fired) > len(self.others) else TESTED


class Question(NamedTuple):
    number: int  # of the photo, among the held-out ones
    photo: LabelledPhoto
    concept: str
    detectors: dict[str, Detector]  # by site


def choose_questions(
    data: LabelledData,
    heldout: list[Layout],
    outcomes: Mapping[str, Tensors],
    concepts: Sequence[int],
    photos: int,
    seed: int,
) -> list[Question]:
    """Up to `photos` for each concept, whatever its detectors do on them. A photo's questions are consecutive.

    All concepts take their photos from one seeded order, which spares runs of the tower. Of a photo's copies
    only the first is asked, so that intervals count it once.
    """
    fires = {site: list(_fires(outcome, heldout)) for site, outcome in outcomes.items()}
    left = dict.fromkeys(concepts, photos)
    questions = []
    asked = set()
    for number in seeded_order(data.heldout, seed):
        if (fingerprint := data.heldout[number].fingerprint()) in asked:
            continue
        asked.add(fingerprint)
        cells = heldout[number]["cells"]
        for row, concept in enumerate(heldout[number]["present"].tolist()):
            if left.get(concept):
                left[concept] -= 1
                detectors = {
                    site: Detector(token, cells[fires[site][number][row]], cells[~fires[site][number][row]])
                    for site, outcome in outcomes.items()
                    if (token := int(outcome["token"][concept, 0])) >= 0
                }
                questions.append(Question(number, data.heldout[number], data.concepts[concept], detectors))
    return questions


def seeded_order(photos: Sequence[LabelledPhoto], seed: int) -> list[int]:
    return sorted(range(len(photos)), key=lambda number: digest(photos[number].fingerprint(), seed))


def _fires(outcome: Tensors, heldout: list[Layout]) -> Iterator[Tensor]:
    """For each photo, [concept in it, cell]: the very patches that were scored."""
    bits = torch.from_numpy(np.unpackbits(outcome["fires"].numpy())).bool()
    start = 0
    for layout in heldout:
        shape = (len(layout["present"]), len(layout["cells"]))
        yield bits[start : (start := start + shape[0] * shape[1])].view(shape)
