"""A plan's batches as a series of jobs, each of which fits the server's limits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from vlm_lens.adapters.batch import Batch
from vlm_lens.engine.plan import Plan
from vlm_lens.remote import shipping
from vlm_lens.remote.client import Client, Job
from vlm_lens.remote.on_server.pixels import OtherPixelsError
from vlm_lens.remote.on_server.tasks import Reduce
from vlm_lens.remote.on_server.walk import Stop
from vlm_lens.remote.parcels import Parcel, Waiting, bytes_of
from vlm_lens.remote.route import make_route
from vlm_lens.remote.server import TooLarge
from vlm_lens.remote.settings import Remote

TRIAL_BYTES = 10_000_000  # of a job, from which a small one first tries whether the server can use files
WHOLE = (
    "It can't be split. Use fewer photos, or a lower vl.Remote(server_bytes=...), at which a study takes fewer "
    "sites at a time and then searches a pool."
)


def make_task(client: Client, plan: Plan) -> Reduce:
    """What each of the plan's jobs carries."""

    def route(plan: Plan) -> list[Stop]:
        written = {site.name for edit in plan.edits for site, _ in edit.requests}
        written |= {site.name for reader in plan.readers.values() for site in reader.graded}
        return make_route(client.model, client.adapter, plan.sites, written, plan.keeps)

    return Reduce(plan, {one: route(one) for one in plan.stages or [plan]})


class Sent(NamedTuple):
    number: int
    parcels: list[Parcel]
    job: Job


class Jobs:
    """Sends the jobs as it is iterated, each while the one before it runs. Replies come in the batches' order.

    With `export`, batches that fit one job are exported on the server.
    """

    def __init__(
        self, client: Client, plan: Plan, batches: Iterable[Batch], export: bool, tell: Callable[[str], Any]
    ) -> None:
        self.client = client
        self.settings = client.settings
        self.task = make_task(client, plan)
        self.waiting = Waiting(client.packer(), self._showing(batches))
        self.export = export
        self.tell = tell
        self.carried = len(shipping.serialise(self.task))  # which also checks that it can travel
        self.whole = any(reader.reducer.one_job for reader in plan.readers.values())
        self.most = float("inf")  # batches a job
        self._may_grow = True
        self._sent = 0
        self._has_reply = False
        self._current: Sent | None = None
        self._ahead: Sent | None = None
        self._told = ""

    def __iter__(self) -> Generator[tuple[dict[str, Any], int]]:
        """Each job's reply, and how many samples it finished."""
        try:
            while self._ahead or self.waiting:
                yield from self._turn()
        finally:
            if self._ahead:
                self._ahead.job.cancel()

    def _turn(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Finishes one job, with the next on its way."""
        current = self._current = self._ahead or self._send(self.waiting)
        self._ahead = None
        fault = None
        try:
            if self.client.server and self.waiting:
                self._ahead = self._send(self.waiting, current.job)
        except Exception as error:  # a bad photo further on must not lose the job under way
            fault = error
        except BaseException:
            current.job.cancel()
            raise
        # What it leaves undone comes before the batches of the job ahead.
        left = Waiting(self.waiting.packer) if self._ahead else self.waiting
        yield from self._finish(current, left)
        if fault:
            raise fault
        while self._ahead and left:
            yield from self._finish(self._send(left), left)

    def _send(self, waiting: Waiting, after: Job | None = None) -> Sent:
        is_first = not (self._has_reply or self._ahead or after)
        parcels = self._take(waiting)
        work = {
            "batches": [parcel.packed for parcel in parcels],
            "export": self.export and is_first and not waiting,
            "seconds": self.settings.job_seconds,
            "reply_bytes": self.settings.job_bytes,
            "whole": self.whole,
        }
        job = self.client.start(self.task, work, self.carried + bytes_of(parcels), after)
        self._sent += 1
        return Sent(self._sent, parcels, job)

    def _take(self, waiting: Waiting) -> list[Parcel]:
        room = float("inf") if self.whole else room_for_samples(self.settings, self.carried)
        if not (self.whole or self._sent) and room + self.carried > self.settings.job_bytes:
            warnings.warn(
                f"The probes alone take {self.carried / 1e6:.1f} MB of each job, so jobs will be larger than "
                "job_bytes. Use fewer sites at a time.",
                stacklevel=2,
            )
        parcels = waiting.take(room, self.most)
        if self.client.server and self.client.takes_files is None and bytes_of(parcels) > TRIAL_BYTES:
            self.client.try_files(parcels)
            waiting.put_back(parcels)
            return waiting.take(room, self.most)
        return parcels

    def _finish(self, sent: Sent, left: Waiting) -> Iterator[tuple[dict[str, Any], int]]:
        """Its reply, if it did anything. The batches that it didn't do go to `left`."""
        parcels = sent.parcels
        self._current = sent
        try:
            reply = self.client.finish(sent.job, self._show)
        except (TooLarge, OtherPixelsError) as error:
            if isinstance(error, TooLarge):
                self._halve(len(parcels), error)
            left.put_back(parcels)
            return
        finally:
            self._current = None
        done = parcels[: reply["batches"]]
        left.put_back(parcels[len(done) :])
        self._resize(len(parcels), reply)
        self._has_reply = True
        if self.client.takes_files is None and any(parcel.from_files for parcel in done):
            self.client.takes_files = True
        yield reply, sum(parcel.samples for parcel in done)

    def _halve(self, batches: int, error: TooLarge) -> None:
        if batches == 1 or self.whole:
            advice = WHOLE if self.whole else "Use fewer sites or a smaller batch_size."
            raise TooLarge(f"The job is too large for the server: {error} {advice}") from None
        self.most = min(self.most, batches // 2)
        self._may_grow = False

    def _resize(self, batches: int, reply: dict[str, Any]) -> None:
        if reply["batches"] < batches:
            self.most = reply["batches"]  # so that later jobs upload no more than they will use
        elif self._may_grow and batches == self.most and reply["seconds"] < self.settings.job_seconds / 2:
            self.most *= 2  # what held an earlier job back may have passed
        self._may_grow = True

    def _showing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A job is sent while the next one's batches are prepared, and its progress must show then too."""
        for batch in batches:
            self._show()
            yield batch

    def _show(self) -> None:
        under_way = [one for one in (self._current, self._ahead) if one]
        status = "; ".join(f"job {one.number}: {one.job.status}" for one in under_way) or "preparing photos"
        if status != self._told:
            self._told = status
            self.tell(status)


def room_for_samples(settings: Remote, carried: int) -> int:
    """Never so little that each photo would pay for a whole upload of the probes."""
    return max(settings.job_bytes - carried, settings.job_bytes // 4)
