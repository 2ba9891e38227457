"""A run as its callers see it: planned, carried out in its output or checkpoints, and described for its results."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from vlm_lens.data.previews import Preview
from vlm_lens.data.samples import Sample
from vlm_lens.engine.edit import Edit, plan_edits
from vlm_lens.engine.plan import Plan, States, make_plan
from vlm_lens.engine.reducers import as_reducer
from vlm_lens.errors import InputError, caller_level
from vlm_lens.model.batch_size import check_batch_size
from vlm_lens.model.decoding import settings_for_probes
from vlm_lens.model.feeding import Options, read_data, sample_digest
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.model.identity import Identity, summarise
from vlm_lens.model.memory import out_of_memory
from vlm_lens.model.parts import Part, Seen
from vlm_lens.model.placement import quantised
from vlm_lens.model.run_loop import OtherSamplesError, RunLoop, exported
from vlm_lens.model.state import unchanged
from vlm_lens.results import store
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.checkpoints import Checkpoints
from vlm_lens.storage.files import to_json, versions
from vlm_lens.storage.fingerprints import fingerprint
from vlm_lens.storage.outputs import Output
from vlm_lens.storage.processes import Processes
from vlm_lens.viz.averages import with_photos
from vlm_lens.viz.layers import with_layers

LOWER = "Lower batch_size, choose fewer sites, or load the model with untiled=True or dtype='bfloat16'."


@dataclass
class Run:
    """What a probe's `present` may know.

    Attributes:
        sites: Those of the probe at hand, in forward order.
        identity: The model's, when the run began.
        hooks: The sites that had TransformerLens hooks.
        stopped: What ended the run early, or None.
        data: As it was given, if it can be read again.
    """

    model: Hookable
    plan: Plan
    options: Options
    part: Part
    identity: Identity
    hooks: list[str]
    stopped: str | None = None
    sites: list[str] = field(default_factory=list)
    data: Any = None

    @property
    def states(self) -> States:
        """By probe and group. The group is None without `groupby`."""
        return self.part.states

    @property
    def samples(self) -> list[Seen]:
        return self.part.samples

    @cached_property
    def previews(self) -> dict[str, list[Preview]]:
        """Small copies of the first samples' photos, by id."""
        return {one.id: one.previews for one in self.samples if one.previews is not None}

    @property
    def skipped(self) -> dict[str, str]:
        """Why each unreadable sample was left out, by its name or else its number."""
        skipped: dict[str, str] = {}
        for number, one in enumerate(self.part.seen, 1):
            if one.fault is not None:
                is_new = one.name and one.name not in skipped
                skipped[one.name if is_new else f"{one.name} sample {number}".strip()] = one.fault
        return skipped

    def provenance(self) -> dict[str, Any]:
        samples = self.samples
        adapter = self.model.adapter
        kinds = quantised(self.model.hf_model)
        return {
            "model": self.identity,
            "dtype": self.part.dtype,
            **({"quantised": sorted(kinds)} if kinds else {}),
            "processor_kwargs": adapter.processor_kwargs,
            "chat_template_kwargs": adapter.template_kwargs,
            "visual_tokens": round(sum(one.visual_tokens for one in samples) / len(samples), 1),
            "prompt": self.part.prompt,
            "first_sample": self.part.first_sample,
            "batch_size": self.options.batch_size,
            "samples": len(samples),
            # A sum, so order doesn't matter.
            "data_fingerprint": f"{sum(one.key for one in samples) % 2**64:016x}",
            "edits": [repr(edit) for edit in self.options.edits],
            "hooks": self.hooks,
            "generate": self.plan.generate,
            "groupby": self.plan.groupby,
            "skipped": self.skipped,
            "stopped": self.stopped,
            "versions": versions(),
        }

    def annotated(self, result: Result) -> Result:
        """Names each sample's photo and site's layer, adds the run's caveats to the notes, and warns of them all."""
        result.dataset = with_photos(result.dataset, {one.id: one.photo for one in self.samples})
        result.dataset = with_layers(result.dataset)
        result.notes.extend(self.caveats())
        warn_of_notes(result)
        return result

    def caveats(self) -> list[str]:
        notes = []
        if self.stopped:
            rest = ", of which the last may be unfinished" if self.plan.stages else ""
            notes.append(
                f"A partial result: {self.stopped} stopped it after {len(self.samples)} sample(s){rest}."
            )
        if skipped := self.skipped:
            notes.append(
                f"{len(skipped)} unreadable sample(s) were skipped, such as {next(iter(skipped))}. "
                "meta['skipped'] lists them."
            )
        leftover = self.hooks if self.options.leftover_hooks is None else self.options.leftover_hooks
        if leftover:
            notes.append(
                f"Measured with hooks on at {leftover[0]}. model.reset_hooks() removes leftover ones."
            )
        if attached := self.identity["hooks"]:
            notes.append(f"Measured with {attached[0]}.")
        return notes


def warn_of_notes(result: Result) -> None:
    for note in result.notes:
        warnings.warn(f"{result.name}: {note}", stacklevel=caller_level())


def plan_run(model: Hookable, reducers: Mapping[str, Any], options: Options) -> Plan:
    """Refuses what can't work, before anything runs."""
    check_options(model, options)
    checked = {name: as_reducer(reducer, name) for name, reducer in reducers.items()}
    generate = options.generate
    settings = settings_for_probes(generate, model.hf_model.generation_config)
    edits = plan_edits(options.edits, model.sites)
    asked = isinstance(generate, Mapping) or bool(generate)
    return make_plan(model.sites, checked, edits, settings, asked, options.groupby, options.early_stop)


def check_options(model: Hookable, options: Options, more_edits: Iterable[Edit] = ()) -> None:
    check_batch_size(options.batch_size)
    if options.limit is not None and options.limit < 1:
        raise InputError(f"limit must be at least 1, not {options.limit}.")
    if not all(any(edit is other for other in options.edits) for edit in model.edits):
        raise InputError(
            "This can't run inside `with model.edited(...)`: what it makes would pass for the unedited model's. "
            "Run it outside the block."
        )
    model._check_edits([*options.edits, *more_edits])


def run_key(model: Hookable, work: Any, options: Options, ignored: Sequence[Any] = ()) -> str:
    """Equal for calls that would give the same numbers from the same samples. `work` is their plans, say."""
    identity = summarise(model.hf_model, model.adapter)
    if identity["hooks"]:  # code on the model may depend on anything, so no other run is like this one
        return uuid.uuid4().hex
    adapter = model.adapter
    view = [
        adapter.processor_kwargs,
        adapter.template_kwargs,
        adapter.chat_template,
        _processor_settings(model),
    ]
    hooks = {
        name: [handle.user_hook for handle in point.fwd_hooks] for name, point in model.hook_dict.items()
    }
    where = model.remote and repr(model.runner)  # which has the host even if NDIF_HOST gave it
    device = model.runner.device.type
    autocast = torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device))
    run = [identity["hash"], autocast, where, view, hooks, work, options.answer, versions()["vlm-lens"]]
    return fingerprint(run, [*_parts_of(model), *ignored])


def _parts_of(model: Hookable) -> list[Any]:
    """What a probe may name, and the model's identity and settings account for."""
    return [model, model.hf_model, model.adapter, model.processor, model.tokenizer]


def _processor_settings(model: Hookable) -> list[str]:
    parts = [getattr(model.processor, name, None) for name in ("image_processor", "video_processor")]
    return [part.to_json_string() for part in parts if part is not None]


def reduce(
    model: Hookable,
    data: Any,
    reducers: Mapping[str, Any],
    options: Options,
    export: bool = False,
    checkpoints: Path | None = None,
) -> Run:
    """Runs reducers over the data, for callers that want their states and no results.

    Args:
        export: Whether the states get each reducer's last step.
        checkpoints: A folder, which the caller removes in the end. The run keeps its work under a name of its own
            there, a finished run's too, and the processes of `accelerate launch` share it.
    """
    with unchanged():
        plan = plan_run(model, reducers, options)
        folder = checkpoints and checkpoints / run_key(model, [plan, export], options)
        return carry_out(model, plan, data, options, export=export, folder=folder)


def carry_out(
    model: Hookable,
    plan: Plan,
    data: Any,
    options: Options,
    *,
    export: bool,
    folder: Path | None = None,
    take_over: Callable[[str], None] = lambda reason: None,
    present: Callable[[Run], Any] | None = None,
    loop_type: type[RunLoop] = RunLoop,
) -> Run:
    """The finished run.

    Args:
        folder: For its checkpoints. Without one, a remote run keeps them in its runner's until it ends.
        take_over: Called with the reason before checkpoints of other samples are dropped. It may refuse.
        present: If the run stops early, `model.partial` is what this makes of the part that was done.
        loop_type: For a run that keeps its finished samples in its own way.
    """
    identity = summarise(model.hf_model, model.adapter)
    hooks = list(model.list_hooks(dir="fwd"))
    again = None if isinstance(data, Iterator) else data
    processes = Processes() if folder else None
    samples, total = read_data(model.adapter, data, options)
    kept = folder
    if not kept and model.runner.checkpoints:
        # That folder serves all runs, and the same probes on other data must leave this one's work alone.
        first, samples = _peek(samples)
        digests = [sample_digest(model.adapter, sample) for sample in first]
        kept = model.runner.checkpoints / run_key(model, [plan.defining, export, digests], options)
    checkpoints = Checkpoints(kept) if kept else None
    loop = loop_type(model.runner, model.adapter, plan, options, checkpoints, processes)
    if present:
        model._make_partial = None
    try:
        with out_of_memory(options.label.lower(), LOWER):
            part = loop.run(samples, total, export)
    except OtherSamplesError as error:
        take_over(str(error))
        _drop(checkpoints, processes)
        if isinstance(data, Iterator):
            raise InputError(
                f"An unfinished run was of other data ({error}), and is dropped. Run again."
            ) from None
        return carry_out(
            model, plan, data, options, export=export, folder=folder, present=present, loop_type=loop_type
        )
    except BaseException as error:
        if present and (done := loop.partial()):
            stopped = type(error).__name__
            model._make_partial = cache(
                lambda: present(
                    Run(model, plan, options, exported(done, plan), identity, hooks, stopped, data=again)
                )
            )
            error.add_note(f"`model.partial` has the result for the first {len(done.samples)} sample(s).")
        raise
    if not folder:
        _drop(checkpoints, None)
    options = replace(options, batch_size=loop.limit.size)  # what "auto" came to
    return Run(model, plan, options, part, identity, hooks, data=again)


def _peek(samples: Iterable[Sample]) -> tuple[list[Sample], Iterable[Sample]]:
    """The first sample if there is one, and all of them."""
    rest = iter(samples)
    first = list(islice(rest, 1))
    return first, samples if isinstance(samples, Sequence) else chain(first, rest)


def _drop(checkpoints: Checkpoints | None, processes: Processes | None) -> None:
    if processes:
        processes.wait()  # until all have read them
    if checkpoints:
        checkpoints.remove()
    if processes:
        processes.wait()


def measure(
    model: Hookable,
    plans: list[Plan],
    data: Any,
    options: Options,
    present: Callable[[Run], dict[str, Result]],
    as_returned: Callable[[dict[str, Result]], Any],
    out: PathLike | None,
    overwrite: bool,
    presenters: Sequence[Any],
    settings: Any,
) -> Any:
    """Runs each plan over the data, and returns what `as_returned` makes of all their results, by name.

    Args:
        presenters: The functions that `present` calls. They may be mended without losing the checkpoints.
        settings: What else shapes the results. Saved results serve only if these and the presenters are the same.
    """
    found: dict[str, Result] = {}

    def key() -> str:
        return run_key(model, [plan.defining for plan in plans], options, presenters)

    def run_plans(output: Output | None) -> list[Run]:
        runs = []
        for number, plan in enumerate(plans):
            where: dict[str, Any] = (
                {"folder": output.work / str(number), "take_over": output.take_over} if output else {}
            )
            run = carry_out(
                model,
                plan,
                data,
                options,
                export=True,
                present=lambda part: as_returned(found | present(part)),
                **where,
            )
            found.update(present(run))
            runs.append(run)
        return runs

    if out is None:
        run_plans(None)
        return as_returned(found)
    shown = fingerprint([presenters, to_json(settings)], _parts_of(model))
    with store.claim_results(out, key(), overwrite=overwrite) as output:
        if output.finished and not overwrite:
            return as_returned(_saved_results(model, data, options, output, shown))
        if output.finished:
            output.take_over("it is finished")
        try:
            runs = run_plans(output)
        finally:
            output.also_known_as(key())  # a probe may have counted or cached as it ran
        digest = fingerprint([shown, [one.digest for one in runs[0].part.seen]])
        for result in found.values():
            result.meta["samples_digest"] = digest
        returned = as_returned(found)
        store.publish(returned, output)
    return returned


def _saved_results(
    model: Hookable, data: Any, options: Options, output: Output, shown: str
) -> dict[str, Result]:
    """The results of the same call. They are refused if its samples weren't these too."""
    saved = {name: Result(name=name, **fields) for name, fields in store.read(output.path)[0].items()}
    samples, _ = read_data(model.adapter, data, options)
    digest = fingerprint([shown, [sample_digest(model.adapter, sample) for sample in samples]])
    if any(result.meta.get("samples_digest") != digest for result in saved.values()):
        output.take_over("it had other samples, or presented them otherwise")
    for result in saved.values():
        warn_of_notes(result)
    return saved
