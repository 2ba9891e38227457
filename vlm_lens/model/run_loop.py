"""The one loop behind every probe, sweep and fit. It resumes, shares work between processes, and keeps checkpoints."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from tqdm.auto import tqdm

from vlm_lens.adapters.base import Adapter
from vlm_lens.data.samples import Sample
from vlm_lens.engine.plan import Plan, States
from vlm_lens.errors import InputError, PhotoError, RemoteError, VLMLensError, caller_level
from vlm_lens.model.batch_size import BatchLimit
from vlm_lens.model.feeding import Feeder, Options, sample_digest
from vlm_lens.model.parts import Part, Seen, join_parts, load_parts
from vlm_lens.model.runner import Runner
from vlm_lens.storage.checkpoints import Checkpoints
from vlm_lens.storage.interrupts import uninterrupted
from vlm_lens.storage.processes import Processes


class OtherSamplesError(InputError):
    """The checkpoints are of other samples than the run's."""


class RunLoop:
    """Puts data through a plan. It is the runner's `Tally` for the part that is under way.

    Args:
        checkpoints: Where parts are kept and resumed from, or None.
        processes: Those that share the samples, which takes checkpoints.
    """

    def __init__(
        self,
        runner: Runner,
        adapter: Adapter,
        plan: Plan,
        options: Options,
        checkpoints: Checkpoints | None = None,
        processes: Processes | None = None,
    ) -> None:
        self.runner = runner
        self.adapter = adapter
        self.plan = plan
        self.options = options
        self.checkpoints = checkpoints
        self.processes = processes if processes and processes.count > 1 else None
        self.parts: list[Part] = []  # finished ones
        self.total: int | None = None
        self.may_export = False
        self.limit = BatchLimit(options.batch_size, runner.device)
        self._begin(0)
        self._can_save = checkpoints is not None

    def run(self, samples: Iterable[Sample], total: int | None, export: bool) -> Part:
        """The whole run as one part, in every process.

        Raises:
            OtherSamplesError: If a sample that the checkpoints cover has changed or gone.
        """
        self.total = total
        self.parts = self._load_parts()
        done = {
            number: seen for part in self.parts for number, seen in zip(part.numbers, part.seen, strict=True)
        }
        self.may_export = export and not done and not self.processes
        mine = self._share(done)
        feeder = Feeder(self.adapter, self.plan, self.options, samples, self.limit)
        feeder.begun = dict(part.begun for part in self.parts if part.begun)
        numbered = self._verified(samples, done, feeder)
        shown = self.options.progress and (not self.processes or self.processes.is_main)
        size = self.total if mine is None else len(done) + len(mine)
        with tqdm(
            total=size, initial=len(done), desc=self.options.label, unit="sample", disable=not shown
        ) as self._bar:
            for is_mine, some in groupby(
                numbered, lambda one: one[0] not in done if mine is None else one[0] in mine
            ):
                if is_mine:
                    self._run_part(feeder, some)
                    continue
                for number, sample in some:
                    feeder.pass_over(sample, done.get(number))
        return self._finish(export)

    def partial(self) -> Part | None:
        """What was measured when the run stopped, with a sweep's unfinished sample, or None."""
        current = self._finished_part()
        if self.plan.stages and self.states:
            entries = self.states["sweep"][None]
            begun = self._part.seen[self._done : self._done + 1]
            if begun and begun[0].passes == len(entries) - self._passes:
                current = replace(current, seen=[*current.seen, *begun], states=self.states)
        parts = [part for part in (*self.parts, current) if part.states]
        whole = join_parts(parts, self.plan)
        return whole if whole.samples else None

    # The runner's tally

    def advance(self, passes: int) -> None:
        self._waiting += passes
        seen = self._part.seen
        while self._done < len(seen) and seen[self._done].passes <= self._waiting:
            self._waiting -= seen[self._done].passes
            self._passes += seen[self._done].passes
            self._done += 1
            self._bar.update()
        self._note_dtype()
        # A finished job is kept at once, since the next may wait in a queue for hours.
        if self.checkpoints and (self.checkpoints.is_due or self.runner.remote):
            self._save()

    def tell(self, status: str) -> None:
        self._bar.set_postfix_str(status)
        if self.plan.stages and self.checkpoints and self.checkpoints.is_due:
            self._save()

    # One part

    def _begin(self, start: int) -> None:
        self._part = Part(start)
        self.states: States = {}
        self.exported = False
        self._done = 0  # samples
        self._passes = 0  # of those samples
        self._waiting = 0  # finished passes of the next one

    def _run_part(self, feeder: Feeder, numbered: Iterator[tuple[int, Sample]]) -> None:
        def with_digests() -> Iterator[tuple[Sample, str]]:
            for place, (number, sample) in enumerate(numbered):
                if not place:
                    self._part.start = number
                yield sample, sample_digest(self.adapter, sample) if self.checkpoints else ""

        try:
            self.runner.run(self.plan, feeder.batches(with_digests(), self._part, bool(self.processes)), self)
            self.advance(0)  # past skipped samples at the end
        except BaseException:
            with suppress(VLMLensError):  # the first error is the one to report
                self._save()
            raise
        self._save()
        self.parts.append(self._finished_part())
        self._begin(0)

    def _finished_part(self) -> Part:
        part = replace(
            self._part, seen=self._part.seen[: self._done], states=self.states, exported=self.exported
        )
        if self.plan.stages and self.states:
            entries = self.states["sweep"][None]
            part.states = {"sweep": {None: entries[: self._passes]}}
            if effects := [fields["effect"] for _, fields in entries[self._passes :]]:
                part.begun = (self._part.seen[self._done].digest, effects)
        return part

    def _save(self) -> None:
        part = self._finished_part()
        # An error within a reducer leaves no states, and the last checkpoint then stands.
        if not (self.checkpoints and self._can_save) or not (part.states or (part.seen and not part.samples)):
            return
        try:
            with uninterrupted():
                part.save(self.checkpoints)
        except (OSError, InputError) as error:
            if self.processes:
                raise
            self._can_save = False  # the result is worth more than its checkpoint
            warnings.warn(
                f"This run can't keep checkpoints, so it won't resume: {error}", stacklevel=caller_level()
            )

    def _note_dtype(self) -> None:
        if not self.states:
            return
        self._part.dtype = self._part.dtype or self.runner.dtype
        if {part.dtype for part in (*self.parts, self._part) if part.dtype} != {self.runner.dtype}:
            self._can_save = False
            if self.checkpoints:
                self.checkpoints.remove()
            self.states.clear()
            raise RemoteError(
                f"The server now holds this model in {self.runner.dtype}, unlike in this run's earlier jobs. Those "
                "have been dropped: run again."
            )

    # The whole run

    def _load_parts(self) -> list[Part]:
        return load_parts(self.checkpoints) if self.checkpoints else []

    def _share(self, done: dict[int, Seen]) -> set[int] | None:
        """The numbers of this process's samples, or None for all that aren't done."""
        if not self.processes:
            return None
        if self.total is None:
            raise InputError("To share an iterator between processes, give its length as limit=.")
        return set(self.processes.share([number for number in range(self.total) if number not in done]))

    def _verified(
        self, samples: Iterable[Sample], done: dict[int, Seen], feeder: Feeder
    ) -> Iterable[tuple[int, Sample]]:
        """The samples with their numbers. A list is checked against what is done before any work starts."""
        closed = any(part.exported for part in self.parts)

        def checked() -> Iterator[tuple[int, Sample]]:
            count = 0
            for count, sample in enumerate(samples, 1):
                seen = done.get(count - 1)
                if seen is None and closed:
                    raise OtherSamplesError("it had fewer samples")
                if seen and seen.digest != sample_digest(self.adapter, sample):
                    raise OtherSamplesError(f"its sample {count} was not the same")
                if seen and seen.fault and not self.options.skip_unreadable:
                    raise OtherSamplesError("it skipped unreadable samples")
                # A mean has let go of a photo after what was then its last sample.
                if seen and seen.photo_samples not in (None, feeder.samples_showing(seen.photo, sample)):
                    raise OtherSamplesError(
                        f"another number of samples showed the photo of its sample {count}"
                    )
                yield count - 1, sample
            if done and max(done) >= count:
                raise OtherSamplesError("it had more samples")

        return list(checked()) if isinstance(samples, Sequence) else checked()

    def _finish(self, export: bool) -> Part:
        if self.processes and self.checkpoints:
            self.processes.wait()
            self.parts = self._load_parts()
            self.processes.wait()  # before any of them removes the files
        whole = join_parts(self.parts, self.plan)
        if whole.seen and not whole.samples:
            raise PhotoError(f"None of the {len(whole.seen)} samples can be read. {whole.seen[0].fault}")
        if not whole.samples:
            raise InputError("There are no samples to probe. An iterator can be used only once.")
        return exported(whole, self.plan) if export else whole


def exported(part: Part, plan: Plan) -> Part:
    """The part after each reducer's last step."""
    return part if part.exported else replace(part, states=plan.export(part.states), exported=True)
