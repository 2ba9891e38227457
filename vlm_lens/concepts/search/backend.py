"""The seam of a study: a back end turns arms into outcomes, and nothing after it sees an activation.

An outcome is the dict of tensors that `detect.outcome` makes:

    token, fit_iou        [concept, top] the best item first; -1 and NaN where there is none
    threshold             [concept]
    fired, intersection   [held-out photo, concept] pixels
    fires                 packed bits: for each held-out photo, [concept in the photo, row of its layout]

An item is a token's id, or for the own-name control a place in `names.OwnNames.spellings`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter, process_time
from typing import TYPE_CHECKING, Any, Protocol

from tqdm.auto import tqdm

from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.settings import Arm, Settings
from vlm_lens.concepts.store import Store, Tensors
from vlm_lens.data.labelled import LabelledData
from vlm_lens.storage.processes import Processes

if TYPE_CHECKING:
    from vlm_lens.lens.transport import Transport
    from vlm_lens.model.hooked_vlm import HookedVLM


@dataclass
class Job:
    """What a back end is asked to study, and the means that it has."""

    model: HookedVLM
    data: LabelledData
    sites: list[str]
    settings: Settings
    store: Store
    processes: Processes
    memory: int
    batch_size: int
    progress: bool
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def talks(self) -> bool:
        return self.progress and self.processes.is_main

    def say(self, text: str) -> None:
        if self.talks:
            print(text, flush=True)

    def bar(self, label: str, total: int, unit: str) -> Any:
        return tqdm(desc=label, total=total, unit=unit, disable=not (self.talks and total))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times a stage, and ends it when every process has."""
        wall, cpu = perf_counter(), process_time()
        yield
        cpu = self.processes.total(process_time() - cpu)
        wall = perf_counter() - wall
        self.seconds[name] = {"wall": round(wall, 1), "cpu": round(cpu, 1)}
        self.say(f"{name}: {wall:,.0f} s, with {cpu:,.0f} s of processor time.")


class Outcomes:
    """The outcomes of a study's arms, each kept in the store under its key as soon as it is known."""

    def __init__(self, store: Store, keys: Mapping[Arm, str]) -> None:
        self.store, self.keys = store, keys

    def missing(self) -> list[Arm]:
        return [arm for arm, key in self.keys.items() if not self.store.outcome_path(key).exists()]

    def __getitem__(self, arm: Arm) -> Tensors:
        return self.store.read_outcome(self.keys[arm])

    def __setitem__(self, arm: Arm, outcome: Tensors) -> None:
        self.store.write_outcome(self.keys[arm], outcome)


class Backend(Protocol):
    """Its methods are called once each, in this order."""

    def transports(self, methods: Sequence[str]) -> dict[str, Transport]:
        """These methods, fitted on the fitting photos at the sites where they apply."""

    def layouts(self) -> tuple[list[Layout], list[Layout]]:
        """Of the fitting photos, then of the held-out ones."""

    @property
    def search(self) -> str:
        """'exact' or 'pool'."""

    def fill(self, outcomes: Outcomes, transports: Mapping[str, Transport]) -> None:
        """Finds and sets every missing outcome."""
