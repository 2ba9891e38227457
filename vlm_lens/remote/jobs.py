"""Runs a plan as a series of jobs, each of which is checkpointed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm_lens.adapters.batch import Batch
from vlm_lens.engine.plain import size_of
from vlm_lens.engine.plan import Plan, States
from vlm_lens.errors import RemoteError
from vlm_lens.model.identity import summarise
from vlm_lens.model.local_runner import frozen
from vlm_lens.model.placement import require_gradients
from vlm_lens.remote import checkpoints, shipping
from vlm_lens.remote.client import Client
from vlm_lens.remote.on_server.tasks import Greet, Packed, Reduce
from vlm_lens.remote.on_server.walk import Stop
from vlm_lens.remote.packing import pack
from vlm_lens.remote.route import make_route
from vlm_lens.remote.server import TooLarge
from vlm_lens.remote.settings import Remote
from vlm_lens.storage.interrupts import uninterrupted

Record = dict[str, Any]
WHOLE = (
    "It can't be split. Use fewer photos, or a lower vl.Remote(server_bytes=...), at which a study takes fewer "
    "sites at a time and then searches a pool."
)


class Parcel:
    """A batch ready to be sent."""

    def __init__(self, batch: Batch) -> None:
        self.packed: Packed = ({name: pack(x) for name, x in batch.inputs.items()}, batch.samples)
        # Both ends hold a job uncompressed, so even blank photos must count for something.
        self.bytes = max(len(shipping.compressed(self.packed)), size_of(self.packed[0]) // 3)
        self.digest, self.samples = shipping.fingerprint(self.packed), len(batch)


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
        taken, size = 1, size - self.first(1)[0].bytes
        while taken < count and len(self.first(taken + 1)) > taken and self.parcels[taken].bytes <= size:
            taken, size = taken + 1, size - self.parcels[taken].bytes
        return self.parcels[:taken]


class RemoteRunner:
    def __init__(self, client: Client, before_run: Callable[[], None]) -> None:
        self.client, self.before_run = client, before_run
        self.tell: Callable[[str], Any] = lambda status: None  # shows how the current job stands
        self._files: list[Path] | None = None

    @cached_property
    def sandboxed(self) -> bool:
        """Costs one small job, which also tells the server's dtype."""
        return bool(self.client.call(Greet(), None))

    def task(self, plan: Plan) -> Reduce:
        return Reduce(plan, self._route(plan), [self._route(stage) for stage in plan.stages])

    def _route(self, plan: Plan) -> list[Stop]:
        written = {site.name for _, _, requests in plan.edits for site, _ in requests}
        graded = (reader for reader in plan.readers.values() if reader.needs_grad)
        written |= {site.name for reader in graded for site, _ in reader.requests}
        return make_route(self.client.model, self.client.adapter, plan.sites, written, plan.keeps)

    def run(
        self,
        plan: Plan,
        batches: Iterable[Batch],
        advance: Callable[[int], Any],
        export: bool = False,
        states: States | None = None,
    ) -> States:
        """As `LocalRunner.run`. A run that fits one job is exported on the server, where its states are."""
        self.before_run()
        if plan.needs_grad and not self.client.server:
            require_gradients(self.client.model)
        states = {} if states is None else states
        with self.keeping(), frozen(self.client.model, plan.needs_grad):
            for record, samples in _Run(self, self.task(plan), batches, export).records():
                if record["exported"]:  # the run's only job
                    advance(samples)
                    return plan.merge({}, record["states"])
                with uninterrupted():
                    states.update(plan.merge(states, record["states"]))
                    advance(samples)
        return plan.export(states) if export else states

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Checkpoints last until the outermost of these blocks has ended well: for work of several runs."""
        if self._files is not None:
            yield
            return
        self._files = []
        try:
            yield
            for path in self._files:
                with suppress(OSError):
                    path.unlink()
        finally:
            self._files = None

    def keep(self, path: Path) -> None:
        if self._files is not None:
            self._files.append(path)


class _Run:
    def __init__(self, runner: RemoteRunner, task: Reduce, batches: Iterable[Batch], export: bool) -> None:
        self.runner, self.client, self.settings = runner, runner.client, runner.client.settings
        self.task = task
        self.waiting, self.export = Waiting(batches), export
        self.carried = len(shipping.compressed(task))  # which also checks that it can travel
        self.whole = any(getattr(reader.reducer, "one_job", False) for reader in task.plan.readers.values())
        self.most = float("inf")  # batches a job
        self.done = self.jobs = 0
        self.key, self.kept, self.dtypes = "", list[Path](), set[str]()
        if server := self.client.server:
            identity = summarise(self.client.model, self.client.adapter)["hash"]
            model = [server.host, server.revision, identity, self.client.layout]
            self.key = shipping.fingerprint([model, task, export])
            server.tell = lambda status: runner.tell(f"job {self.jobs + 1}: {status}")

    def records(self) -> Iterator[tuple[Record, int]]:
        while first := self.waiting.first(1):
            path = self.settings.folder / f"{self.key}-{self.done}-{first[0].digest}.safetensors"
            record = self._resumed(path) if self.key else None
            if record is None:
                record = self._job()
                if self.key:
                    checkpoints.save(path, record)
            self._keep(path, record["dtype"])
            count = len(record["digests"])
            samples = sum(parcel.samples for parcel in self.waiting.parcels[:count])
            del self.waiting.parcels[:count]
            self.done, self.jobs = self.done + count, self.jobs + 1
            yield record, samples

    def _keep(self, path: Path, dtype: str) -> None:
        self.runner.keep(path)
        self.dtypes.add(dtype)
        if len(self.dtypes) > 1:
            for earlier in self.kept:
                earlier.unlink(missing_ok=True)
            raise RemoteError(
                f"The server now holds this model in {dtype}, unlike in this run's earlier jobs. Those have been "
                "dropped: run again."
            )
        self.kept.append(path)

    def _resumed(self, path: Path) -> Record | None:
        if (record := checkpoints.load(path)) is None:
            return None
        # What was a whole run is of no use to a longer one.
        ahead = self.waiting.first(len(record["digests"]) + (record["exported"] or self.whole))
        if [parcel.digest for parcel in ahead] != record["digests"]:
            return None
        self.client.adopt(record["dtype"])
        return record

    def _job(self) -> Record:
        halved = False
        while True:
            parcels = self._next()
            is_all = not self.done and len(self.waiting.first(len(parcels) + 1)) == len(parcels)
            work = {"batches": [parcel.packed for parcel in parcels], "export": self.export and is_all}
            work |= {"seconds": self.settings.job_seconds, "reply_bytes": self.settings.job_bytes}
            try:
                reply = self.client.call(self.task, {**work, "whole": self.whole})
                break
            except TooLarge as error:
                if len(parcels) == 1 or self.whole:
                    advice = WHOLE if self.whole else "Use fewer sites or a smaller batch_size."
                    raise RemoteError(f"The job is too large for the server: {error} {advice}") from None
                self.most, halved = len(parcels) // 2, True
        if reply["batches"] < len(parcels):
            self.most = reply["batches"]  # so that the next job uploads no more than it will use
        elif not halved and len(parcels) == self.most and reply["seconds"] < self.settings.job_seconds / 2:
            self.most *= 2  # what held an earlier job back may have passed
        digests = [parcel.digest for parcel in parcels[: reply["batches"]]]
        kept = {name: reply[name] for name in ("states", "exported")}
        return {"digests": digests, "dtype": str(self.client.model.dtype), **kept}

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
