"""What remote work will cost, worked out without a server."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from vlm_lens.adapters.base import Adapter
from vlm_lens.data.samples import Sample
from vlm_lens.remote.jobs import Parcel, room_for_samples
from vlm_lens.remote.settings import Remote

T = TypeVar("T")
MEASURED = 8  # samples, from which the size of all is judged
CODE_BYTES = 40_000  # of a job, with the outline of the model

CODE_BYTES = 40_000  # of a job, with the outline of the model


class StageCost(NamedTuple):
    """In bytes. `down` is before compression, and `memory` is what a job holds beside the model's own pass."""

    name: str
    jobs: int
    up: int
    down: int
    memory: int


@dataclass(repr=False)
class Estimate:
    """From `vl.dry_run`. Jobs are counted by bytes; a slow server may cut them into more."""

    stages: list[StageCost]
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> StageCost:
        return _together("Total", self.stages)

    def __repr__(self) -> str:
        names = dict.fromkeys(stage.name for stage in self.stages)
        stages = [_together(name, [stage for stage in self.stages if stage.name == name]) for name in names]
        rows: list[tuple[str, ...]] = [("", "jobs", "up", "down", "server memory")]
        rows += [(one.name, f"{one.jobs:,}", *map(readable, one[2:])) for one in [*stages, self.total]]
        lines = [
            f"{name:<18}{jobs:>6}{up:>11}{down:>11}{memory:>15}" for name, jobs, up, down, memory in rows
        ]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


class Photos(NamedTuple):
    """Some samples, by number, their mean size on the wire, and their most visual tokens."""

    number: int
    bytes_each: int
    cells: int

    @classmethod
    def measure(cls, adapter: Adapter, samples: Sequence[Sample], number: int) -> Photos:
        items = [adapter.prepare(sample) for sample in samples[:MEASURED]]
        sizes = [Parcel(adapter.collate([item])).bytes for item in items]
        cells = max(int(item.tokens.patches["visual"].used.sum()) for item in items)
        return cls(number, sum(sizes) // len(sizes), cells)

    def a_job(self, remote: Remote, carried: int) -> int:
        """How many fit in one job beside what it carries."""
        return min(self.number, max(1, room_for_samples(remote, carried + CODE_BYTES) // self.bytes_each))

    def stage(
        self, name: str, remote: Remote, carried: int, reply: int, memory: int, reply_each: int = 0
    ) -> StageCost:
        """A pass in which every job uploads `carried` bytes, and downloads `reply` and `reply_each` a sample."""
        jobs = -(-self.number // self.a_job(remote, carried))
        up = self.number * self.bytes_each + jobs * (carried + CODE_BYTES)
        return StageCost(name, jobs, up, jobs * reply + self.number * reply_each, memory + carried)


def in_groups(items: Iterable[T], fits: Callable[[list[T]], bool]) -> list[list[T]]:
    """Consecutive items, as many at a time as fit, and at least one."""
    groups: list[list[T]] = []
    for item in items:
        if groups and fits([*groups[-1], item]):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def readable(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"


def _together(name: str, stages: list[StageCost]) -> StageCost:
    jobs, up, down = (sum(getattr(stage, part) for stage in stages) for part in ("jobs", "up", "down"))
    return StageCost(name, jobs, up, down, max((stage.memory for stage in stages), default=0))
