"""A plan's batches as a series of jobs, each of which fits the server's limits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vlm_lens.adapters.batch import Batch
from vlm_lens.engine.plain import size_of
from vlm_lens.engine.plan import Plan
from vlm_lens.errors import RemoteError
from vlm_lens.remote import shipping
from vlm_lens.remote.client import Client
from vlm_lens.remote.on_server.tasks import Packed, Reduce
from vlm_lens.remote.on_server.walk import Stop
from vlm_lens.remote.route import make_route
from vlm_lens.remote.server import TooLarge
from vlm_lens.remote.settings import Remote
from vlm_lens.remote.shipping import pack

WHOLE = (
    "It can't be split. Use fewer photos, or a lower vl.Remote(server_bytes=...), at which a study takes fewer "
    "sites at a time and then searches a pool."
)


class Parcel:
    """A batch ready to be sent."""

    def __init__(self, batch: Batch) -> None:
        self.packed: Packed = ({name: pack(x) for name, x in batch.inputs.items()}, batch.samples)
        # Both ends hold a job uncompressed, so even blank photos must count for something.
        self.bytes = max(len(shipping.serialise(self.packed)), size_of(self.packed[0]) // 3)
        self.samples = len(batch)


class Waiting:
    """The batches that no job has finished, prepared only as far ahead as is asked."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.parcels: list[Parcel] = []
        self._rest = map(Parcel, batches)

    def first(self, count: int) -> list[Parcel]:
        while len(self.parcels) < count and (parcel := next(self._rest, None)):
            self.parcels.append(parcel)
        return self.parcels[:count]

    def within(self, size: float, count: float) -> list[Parcel]:
        """As many as fit both limits, and at least one."""
        taken = 1
        size -= self.first(1)[0].bytes
        while taken < count and len(self.first(taken + 1)) > taken and self.parcels[taken].bytes <= size:
            size -= self.parcels[taken].bytes
            taken += 1
        return self.parcels[:taken]


def make_task(client: Client, plan: Plan) -> Reduce:
    """What each of the plan's jobs carries."""

    def route(plan: Plan) -> list[Stop]:
        written = {site.name for edit in plan.edits for site, _ in edit.requests}
        graded = (reader for reader in plan.readers.values() if reader.reducer.needs_grad)
        written |= {site.name for reader in graded for site, _ in reader.requests}
        return make_route(client.model, client.adapter, plan.sites, written, plan.keeps)

    return Reduce(plan, {one: route(one) for one in plan.stages or [plan]})


class Jobs:
    """Sends the jobs as it is iterated. With `export`, batches that fit one job are exported on the server."""

    def __init__(
        self, client: Client, plan: Plan, batches: Iterable[Batch], export: bool, tell: Callable[[str], Any]
    ) -> None:
        self.client = client
        self.settings = client.settings
        self.task = make_task(client, plan)
        self.waiting = Waiting(batches)
        self.export = export
        self.carried = len(shipping.serialise(self.task))  # which also checks that it can travel
        self.whole = any(reader.reducer.one_job for reader in plan.readers.values())
        self.most = float("inf")  # batches a job
        self.jobs = 0
        if client.server:
            client.server.tell = lambda status: tell(f"job {self.jobs + 1}: {status}")

    def __iter__(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each job's reply, and how many samples it finished."""
        while self.waiting.first(1):
            reply = self._job()
            samples = sum(parcel.samples for parcel in self.waiting.parcels[: reply["batches"]])
            del self.waiting.parcels[: reply["batches"]]
            self.jobs += 1
            yield reply, samples

    def _job(self) -> dict[str, Any]:
        halved = False
        while True:
            parcels = self._next()
            is_all = not self.jobs and len(self.waiting.first(len(parcels) + 1)) == len(parcels)
            work = {"batches": [parcel.packed for parcel in parcels], "export": self.export and is_all}
            work |= {"seconds": self.settings.job_seconds, "reply_bytes": self.settings.job_bytes}
            try:
                reply = self.client.call(self.task, {**work, "whole": self.whole})
                break
            except TooLarge as error:
                if len(parcels) == 1 or self.whole:
                    advice = WHOLE if self.whole else "Use fewer sites or a smaller batch_size."
                    raise RemoteError(f"The job is too large for the server: {error} {advice}") from None
                self.most = len(parcels) // 2
                halved = True
        if reply["batches"] < len(parcels):
            self.most = reply["batches"]  # so that the next job uploads no more than it will use
        elif not halved and len(parcels) == self.most and reply["seconds"] < self.settings.job_seconds / 2:
            self.most *= 2  # what held an earlier job back may have passed
        return dict(reply)

    def _next(self) -> list[Parcel]:
        if self.whole:
            return self.waiting.within(float("inf"), float("inf"))
        room = room_for_samples(self.settings, self.carried)
        if room + self.carried > self.settings.job_bytes and not self.jobs:
            warnings.warn(
                f"The probes alone take {self.carried / 1e6:.1f} MB of each job, so jobs will be larger than "
                "job_bytes. Use fewer sites at a time.",
                stacklevel=2,
            )
        return self.waiting.within(room, self.most)


def room_for_samples(settings: Remote, carried: int) -> int:
    """Never so little that each photo would pay for a whole upload of the probes."""
    return max(settings.job_bytes - carried, settings.job_bytes // 4)
