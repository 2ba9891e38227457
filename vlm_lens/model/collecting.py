"""`model.collect`: the run loop, with each finished sample's record as its checkpoint."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from vlm_lens.data.labelled import LabelledData
from vlm_lens.data.paths import printable
from vlm_lens.data.samples import Sample, file_names
from vlm_lens.data.video import Video
from vlm_lens.engine.collector import Collector
from vlm_lens.engine.plan import Kinds, Plan, requests
from vlm_lens.errors import FileFormatError, InputError, caller_level
from vlm_lens.model.feeding import Feeder, Options, read_data, sample_digest
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.model.parts import Part, Seen
from vlm_lens.model.run import Run, carry_out, plan_run, run_key
from vlm_lens.model.run_loop import RunLoop
from vlm_lens.model.state import unchanged
from vlm_lens.results.activations.catalogue import FILE, read_catalogue
from vlm_lens.results.activations.stored import Activations
from vlm_lens.results.activations.tables import sample_fields
from vlm_lens.results.activations.writing import CollectionWriter
from vlm_lens.storage.atomic import PARTIAL, PathLike
from vlm_lens.storage.fingerprints import fingerprint
from vlm_lens.storage.interrupts import uninterrupted
from vlm_lens.storage.outputs import Earlier, Output, claim
from vlm_lens.storage.records import RecordFiles

NAME = "collect"  # of the plan's one reducer
RECORDS = "records"  # within the output's unfinished work


class CollectingLoop(RunLoop):
    """Writes each sample as soon as it is finished, and holds none. Each is then a part of its own."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert self.checkpoints
        self._files = RecordFiles(self.checkpoints.folder)
        self._described: dict[int, dict[str, Any]] = {}  # the samples under way, by number
        self._written = 0  # of the current part
        self._has_checked_space = False

    def advance(self, passes: int) -> None:
        super().advance(passes)
        self._save()

    def _load_parts(self) -> list[Part]:
        parts = (header["part"] for _, header in self._files.headers())
        return [Part(**{**part, "seen": [Seen(**seen) for seen in part["seen"]]}) for part in parts]

    def _run_part(self, feeder: Feeder, numbered: Iterator[tuple[int, Sample]]) -> None:
        def described() -> Iterator[tuple[int, Sample]]:
            for number, sample in numbered:
                self._described[number] = _describe(sample)
                yield number, sample

        self._written = 0
        super()._run_part(feeder, described())

    def _save(self) -> None:
        """Unlike a probe's checkpoint, it can't be done without, so a full disk ends the run."""
        entries = self.states.get(NAME, {}).get(None, [])
        while self._can_save and self._written < self._done:
            seen = self._part.seen[self._written]
            if seen.fault is None and not entries:  # an error in a later batch has cleared the states
                return
            with uninterrupted():
                self._write(self._part.start + self._written, seen, None if seen.fault else entries[0])
                del entries[: 0 if seen.fault else 1]
                self._written += 1

    def _write(self, number: int, seen: Seen, entry: Mapping[str, Any] | None) -> None:
        part = vars(replace(self._part, start=number, states={})) | {"seen": [vars(seen)]}
        if entry is None:
            self._files.write(_record_name(number), {}, {"part": part})
        else:
            sample = {"sample": seen.id, "photo": seen.photo, **entry["about"]}
            header = {"part": part, "sample": sample | self._described[number]}
            self._files.write(_record_name(number), entry["record"], header)
            self._check_space(self._files.path(_record_name(number)))
        del self._described[number]

    def _check_space(self, first: Path) -> None:
        """Only a warning, since later samples may be smaller, and room can be made while the run goes on."""
        if self._has_checked_space or self.total is None:
            return
        self._has_checked_space = True
        needed = first.stat().st_size * (self.total - sum(len(part.seen) for part in self.parts) - 1)
        if needed > (free := shutil.disk_usage(first).free):
            warnings.warn(
                f"The other samples will take about {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free. Make "
                "room, or collect fewer sites or tokens.",
                stacklevel=caller_level(),
            )


def plan_collection(model: Hookable, sites: Any, tokens: Kinds, pool: str | None, options: Options) -> Plan:
    return plan_run(model, {NAME: Collector(requests(model.sites, sites, tokens), pool)}, options)


def run_collect(
    model: Hookable, data: Any, plan: Plan, options: Options, out: PathLike, overwrite: bool
) -> Activations:
    if not isinstance(out, str | Path) and not hasattr(out, "__fspath__"):
        raise InputError(f"out names the folder for the activations, such as 'acts/', not {out!r}.")
    if isinstance(data, LabelledData):
        data = data.samples()
    with unchanged():
        key = run_key(model, [NAME, plan.defining], options)
        with claim(out, key, overwrite=overwrite, main=FILE, inspect=_inspect) as output:
            if output.finished and not overwrite:
                _require_same_samples(model, data, options, output)
                output.processes.on_main(lambda: _remove_published_records(output))
            else:
                if output.finished:
                    output.take_over("it is finished")
                run = carry_out(
                    model,
                    plan,
                    data,
                    options,
                    export=False,
                    folder=output.work / RECORDS,
                    take_over=output.take_over,
                    loop_type=CollectingLoop,
                )
                output.processes.on_main(lambda: _publish(run, output))
    stored = Activations(out)
    for note in stored.notes:
        warnings.warn(note, stacklevel=caller_level())
    return stored


def _publish(run: Run, output: Output) -> None:
    """The records stay where they are until the collection is whole, so a kill here loses nothing."""
    collector = run.plan.readers[NAME].reducer
    assert isinstance(collector, Collector)
    digest = fingerprint([seen.digest for seen in run.part.seen])
    settings = {"tokens": collector.sites, "pool": collector.pool}
    meta = {**run.provenance(), "settings": settings, "samples_digest": digest}
    records = RecordFiles(output.work / RECORDS)
    token_text = cache(lambda token: run.model.tokenizer.decode([token]))
    for left in output.path.glob(f"{PARTIAL}*/new/rows-*"):  # by a kill. Its links would hold on to the disk
        shutil.rmtree(left.parents[1], ignore_errors=True)
    with output.publishing() as waiting:
        folder = f"rows-{fingerprint([output.keys[0], digest, run.skipped, run.part.dtype])[:12]}"
        writer = CollectionWriter(waiting, folder, collector.tables, token_text)
        for number, seen in enumerate(run.part.seen):
            if seen.fault is None:
                name = _record_name(number)
                writer.adopt(records.path(name), records.read(name), records.header(name)["sample"])
        writer.finish(meta, run.caveats()).save(output.file, output.keys)
    for earlier in output.path.glob("rows-*"):
        with suppress(OSError):  # only those that are now empty
            earlier.rmdir()


def _inspect(file: Path) -> Earlier:
    try:
        folder = file.parent / read_catalogue(file).folder
    except FileFormatError:
        return Earlier()
    return Earlier(
        files=[
            *folder.glob("[0-9]*.safetensors"),
            *folder.glob("index-*.parquet"),
            folder / "samples.parquet",
        ]
    )


def _require_same_samples(model: Hookable, data: Any, options: Options, output: Output) -> None:
    samples, _ = read_data(model.adapter, data, options)
    digest = fingerprint([sample_digest(model.adapter, sample) for sample in samples])
    if read_catalogue(output.file).meta.get("samples_digest") != digest:
        output.take_over("it had other samples")


def _remove_published_records(output: Output) -> None:
    """A kill just after the end leaves them. Those of an attempt to replace the collection stay."""
    headers = RecordFiles(output.work / RECORDS).headers()
    digest = fingerprint([seen["digest"] for _, header in headers for seen in header["part"]["seen"]])
    if digest == read_catalogue(output.file).meta["samples_digest"]:
        shutil.rmtree(output.work, ignore_errors=True)


def _describe(sample: Sample) -> dict[str, Any]:
    sources = [source.source if isinstance(source, Video) else source for source in sample.image_list]
    files = [printable(source) for source in sources] if file_names(sample.image_list) else []
    return {"files": files, **sample_fields(sample.metadata, sample.labels)}


def _record_name(number: int) -> str:
    return f"{number:09d}"
