"""A run from end to end: samples into batches, batches through a runner, states into results."""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from vlm_lens._callers import caller_level
from vlm_lens.adapters.answers import spellings
from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.adapters.messages import conversation
from vlm_lens.data.preflight import checked_samples
from vlm_lens.data.samples import Answer, Columns, Folder, Prompt, Sample, as_samples, sample_name
from vlm_lens.engine.plan import Plan, States
from vlm_lens.engine.reducers import photo_key
from vlm_lens.engine.resolve import make_plan
from vlm_lens.errors import InputError, PhotoError
from vlm_lens.model.decoding import settings_in_force
from vlm_lens.model.identity import Identity, difference, summarise
from vlm_lens.model.lookahead import PhotoCounts
from vlm_lens.model.memory import out_of_memory
from vlm_lens.model.placement import quantised
from vlm_lens.model.state import unchanged
from vlm_lens.results.averages import with_photos
from vlm_lens.results.build import from_state, grouped
from vlm_lens.results.collection import Results
from vlm_lens.results.previews import Preview, preview
from vlm_lens.results.result import Result
from vlm_lens.storage.files import versions

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM

MAX_PREVIEWS = 16
LOOKED_AT = 32  # samples, to see whether the data has answers
OWN_PROMPTS = "(each sample's own)"
LOWER = "Lower batch_size, choose fewer sites, or load the model with untiled=True or dtype='bfloat16'."


@dataclass
class Options:
    """The arguments of `HookedVLM.probe`."""

    prompt: Prompt | None = None
    edits: list[Any] = field(default_factory=list)
    generate: dict[str, Any] | None = None
    batch_size: int = 1
    groupby: str | None = None
    limit: int | None = None
    early_stop: bool = True
    progress: bool = True
    label: str = "Probing"
    skip_unreadable: bool = False
    answer: Answer | None = None  # in place of the samples' own
    columns: Columns | None = None
    image_folder: Folder | None = None
    leftover_hooks: list[str] | None = None  # the hooked sites that this call didn't ask for; by default all


@dataclass
class Run:
    """What presentation may know. `sites` are those of the probe at hand, in forward order."""

    model: HookedVLM
    plan: Plan
    options: Options
    states: States = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # of the samples' content
    photos: dict[str, str] = field(default_factory=dict)  # each sample's `photo_key`, by its id
    visual_tokens: list[int] = field(default_factory=list)  # how many each sample has
    previews: dict[str, list[Preview]] = field(default_factory=dict)  # of the first samples' photos
    prompt: Any = None  # the one that all samples had
    first_sample: str | None = None  # its text, as the model read it
    answers: list[list[str]] = field(default_factory=list)  # each sample's forced one, in each spelling
    skipped: dict[str, str] = field(default_factory=dict)  # why, by sample
    wants_photos: bool = False
    stopped: str | None = None  # what ended the run early
    hooks: list[str] = field(default_factory=list)  # the sites that had TransformerLens hooks
    identity: Identity = field(default_factory=dict)  # of the model, when the run began

    def samples_in(self, passes: int) -> int:
        """How many samples that many passes finish. A sweep makes one for each spelling of an answer."""
        if not self.plan.stages:
            return passes
        return bisect_right(list(accumulate(max(len(some), 1) for some in self.answers)), passes)

    def provenance(self) -> dict[str, Any]:
        return {
            "model": self.identity,
            "dtype": str(self.model.hf_model.dtype).removeprefix("torch."),
            **({"quantised": sorted(kinds)} if (kinds := quantised(self.model.hf_model)) else {}),
            "processor_kwargs": self.model.adapter.processor_kwargs,
            "visual_tokens": round(sum(self.visual_tokens) / max(len(self.visual_tokens), 1), 1),  # a sample
            "chat_template_kwargs": self.model.adapter.template_kwargs,
            "prompt": self.prompt,
            "first_sample": self.first_sample,
            "batch_size": self.options.batch_size,
            "samples": len(self.keys),
            "data_fingerprint": f"{sum(self.keys) % 2**64:016x}",  # a sum, so order doesn't matter
            "edits": [repr(edit) for edit in self.options.edits],
            "hooks": self.hooks,
            "generate": self.plan.generate,
            "groupby": self.plan.groupby,
            "skipped": self.skipped,
            "stopped": self.stopped,
            "versions": versions(),
        }

    def annotated(self, result: Result) -> Result:
        """Names each sample's photo, adds the run's caveats to the result's notes, and warns of them all."""
        result.dataset = with_photos(result.dataset, self.photos)
        if self.stopped:
            rest = ", of which the last may be unfinished" if self.plan.stages else ""
            result.notes.append(
                f"A partial result: {self.stopped} stopped it after {len(self.keys)} sample(s){rest}."
            )
        if self.skipped:
            result.notes.append(
                f"{len(self.skipped)} unreadable sample(s) were skipped, such as {next(iter(self.skipped))}. "
                "meta['skipped'] lists them."
            )
        if leftover := self.hooks if self.options.leftover_hooks is None else self.options.leftover_hooks:
            result.notes.append(
                f"Measured with hooks on at {leftover[0]}. model.reset_hooks() removes leftover ones."
            )
        for note in result.notes:
            warnings.warn(f"{result.name}: {note}", stacklevel=caller_level())
        return result


def probe(model: HookedVLM, data: Any, probes: Any, options: Options) -> Results:
    named = _named(probes)
    finished: dict[str, Result] = {}

    def present(run: Run) -> Results:
        found = finished | {name: _present(name, named[name], run) for name in run.plan.readers}
        return Results({name: found[name] for name in named if name in found})

    with unchanged():
        for run in _runs(model, data, reducers_of(model, named), options):
            finished.update(carry_out(run, data, present, True))
    return Results({name: finished[name] for name in named})


def _runs(model: HookedVLM, data: Any, reducers: dict[str, Any], options: Options) -> list[Run]:
    """One run, unless some probes read the samples' answers and others follow the model's own replies."""
    run = _planned(model, reducers, options)
    forced = run.plan.answer_readers
    if not (forced and run.plan.follows_reply and _starts_with_answers(data, options)):
        return [run]
    free = {name: reducer for name, reducer in reducers.items() if name not in forced}
    answered = {name: reducers[name] for name in forced}
    return [_planned(model, answered, replace(options, generate=None)), _planned(model, free, options)]


def _starts_with_answers(data: Any, options: Options) -> bool:
    if isinstance(data, Iterator):  # it could be neither looked into nor run twice
        return False
    samples, _ = as_samples(data, options.prompt, columns=options.columns, image_folder=options.image_folder)
    return any(spellings(sample.answer) for sample in islice(samples, LOOKED_AT))


def reduce(
    model: HookedVLM, data: Any, reducers: Mapping[str, Any], options: Options, export: bool = False
) -> Run:
    """The reducers' states, in `.states[name][group]`; the group is None without `groupby`."""
    with unchanged():
        run = _planned(model, reducers, options)
        _execute(run, data, export, [])
    return run


def carry_out(run: Run, data: Any, present: Callable[[Run], Any], export: bool) -> Any:
    """What `present` makes of the finished run. If it stops early, `model.partial` has what was done."""
    run.model._keep_partial(None)
    counts: list[int] = []
    try:
        with out_of_memory(run.options.label.lower(), LOWER):
            _execute(run, data, export, counts)
    except BaseException as error:
        # A sweep holds the sample that it was working on too.
        passes = len(run.states["sweep"][None]) if run.plan.stages and run.states else sum(counts)
        if run.states and (done := run.samples_in(passes)):
            part = replace(run, keys=run.keys[:done], stopped=type(error).__name__)
            run.model._keep_partial(
                lambda: present(replace(part, states=run.plan.export(run.states)) if export else part)
            )
            error.add_note(f"`model.partial` has the result for the first {done} sample(s).")
        raise
    return present(run)


def check_options(model: HookedVLM, options: Options, more_edits: Iterable[Any] = ()) -> None:
    for name, value in (("batch_size", options.batch_size), ("limit", options.limit)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
    if not all(any(edit is other for other in options.edits) for edit in model.edits):
        raise InputError(
            "This can't run inside `with model.edited(...)`: what it makes would pass for the unedited model's. "
            "Run it outside the block."
        )
    check_edits(model, [*options.edits, *more_edits])


def check_edits(model: HookedVLM, edits: Iterable[Any]) -> None:
    made_for = [edit for edit in edits if getattr(edit, "identity", None)]
    identity = model.identity if made_for else {}
    for edit in made_for:
        if reason := difference(edit.identity, identity):
            raise InputError(f"The edit {edit.name!r} was made for another model ({reason}). Make it again.")


def _planned(model: HookedVLM, reducers: Mapping[str, Any], options: Options) -> Run:
    check_options(model, options)
    plan = make_plan(
        model.sites, reducers, options.edits, options.generate, options.groupby, options.early_stop
    )
    if plan.generate:
        plan.generate = settings_in_force(plan.generate, model.hf_model.generation_config)
    wants_photos = any(getattr(reducer, "wants_photos", False) for reducer in reducers.values())
    return Run(model, plan, options, wants_photos=wants_photos)


def _execute(run: Run, data: Any, export: bool, counts: list[int]) -> None:
    model, options = run.model, run.options
    run.identity = summarise(model.hf_model, model.adapter)
    run.hooks = list(model.list_hooks(dir="fwd"))
    samples, total = checked_samples(
        data,
        options.prompt,
        options.limit,
        options.skip_unreadable,
        model.adapter.check_prompt,
        columns=options.columns,
        image_folder=options.image_folder,
    )
    marks = model.adapter.marks
    repeated = PhotoCounts(run.plan, samples, lambda one: conversation(one, marks)[1], options.progress)
    bar = tqdm(total=total, desc=options.label, unit="sample", disable=not options.progress)
    with bar, model._one_run(total):

        def advance(count: int) -> None:
            counts.append(count)
            bar.update(run.samples_in(sum(counts)) - bar.n if run.plan.stages else count)

        model.runner.tell = bar.set_postfix_str
        run.states = model.runner.run(run.plan, _batches(run, samples, repeated), advance, export, run.states)
    if run.skipped and not run.keys:
        raise PhotoError(
            f"None of the {len(run.skipped)} samples can be read. {next(iter(run.skipped.values()))}"
        )
    if not run.keys:
        raise InputError("There are no samples to probe. An iterator can be used only once.")


def _batches(run: Run, samples: Iterable[Sample], repeated: PhotoCounts) -> Iterator[Batch]:
    adapter = run.model.adapter
    # Sampling draws for a whole batch at once, which would tie a reply to its neighbours.
    sampled = run.plan.generate and run.plan.generate["do_sample"]
    # A sweep's batches are of one sample's variants.
    size = 1 if sampled or run.plan.stages else run.options.batch_size
    items: list[Prepared] = []
    for item in _prepared(run, samples, repeated):
        if items and adapter.batch_key(item) != adapter.batch_key(items[0]):
            yield run.model.collate(items)
            items = []
        items.append(item)
        if len(items) == size:
            yield run.model.collate(items)
            items = []
    if items:
        yield run.model.collate(items)


def _prepared(run: Run, samples: Iterable[Sample], repeated: PhotoCounts) -> Iterator[Prepared]:
    adapter = run.model.adapter
    names: dict[str, int] = {}
    for number, sample in enumerate(samples, 1):
        sample = replace(sample, answer=_answer_to_force(run, sample))
        try:
            items = adapter.prepare_spellings(sample) if run.plan.stages else [adapter.prepare(sample)]
        except PhotoError as error:
            if not run.options.skip_unreadable:
                raise
            name = sample_name(sample)
            name = name if name and name not in run.skipped else f"{name} sample {number}".strip()
            run.skipped[name] = str(error)
            continue
        if len(items) > 1 and not run.plan.sums_spellings:
            raise InputError("An objective of your own can't be summed over spellings. Give one answer.")
        run.prompt = sample.prompt if not run.keys or _same(sample.prompt, run.prompt) else OWN_PROMPTS
        run.answers.append([item.answer for item in items if item.answer])
        _register(run, items[0], names)
        count = repeated.of(items[0].tokens)
        for item in items:
            item.tokens.id = items[0].tokens.id
            item.tokens.photo_samples = count
            yield item


def _answer_to_force(run: Run, sample: Sample) -> Answer | None:
    """The call's answer or else the sample's, but none where it would displace the model's own reply."""
    if run.options.answer is not None:
        return run.options.answer
    count = len(spellings(sample.answer))
    readers = run.plan.answer_readers
    if count and run.plan.follows_reply and readers:
        raise InputError(
            f"The probe {readers[0]!r} reads the samples' answers, and another follows the model's own replies. "
            "With this data that takes two calls: run them apart."
        )
    if run.plan.follows_reply or (count > 1 and not readers and not run.plan.stages):
        return None
    return sample.answer


def _same(prompt: Any, other: Any) -> bool:
    return prompt is other or (isinstance(prompt, str) and prompt == other)  # messages may hold arrays


def _register(run: Run, item: Prepared, names: dict[str, int]) -> None:
    tokens, groupby = item.tokens, run.plan.groupby
    if groupby is not None and groupby not in tokens.metadata:
        raise InputError(
            f"{tokens.id} has no {groupby!r} to group by. Its metadata has {list(tokens.metadata)}."
        )
    names[tokens.id] = names.get(tokens.id, 0) + 1
    if names[tokens.id] > 1:  # the same photo under another prompt, say
        tokens.id = f"{tokens.id}#{names[tokens.id]}"
    run.keys.append(tokens.key)
    run.photos[tokens.id] = photo_key(tokens.photo_hashes)
    run.visual_tokens.append(int(tokens.patches["visual"].used.sum()))
    run.first_sample = run.first_sample or item.text
    if run.wants_photos and len(run.previews) < MAX_PREVIEWS:
        run.previews[tokens.id] = [preview(photo) for photo in item.photos]


def _named(probes: Any) -> dict[str, Any]:
    if not isinstance(probes, Mapping):
        listed = probes if isinstance(probes, list | tuple) else [probes]
        probes = {str(getattr(probe, "name", type(probe).__name__.lower())): probe for probe in listed}
        if len(probes) < len(listed):
            raise InputError("Two probes have the same name. Pass them as {name: probe}.")
    if not probes or not all(isinstance(name, str) for name in probes):
        raise InputError("Give at least one probe, as {name: probe} with text for names.")
    return dict(probes)


def reducers_of(model: HookedVLM, probes: Any) -> dict[str, Any]:
    return {name: _reducer(model, probe) for name, probe in _named(probes).items()}


def _reducer(model: HookedVLM, probe: Any) -> Any:
    makes_one = not isinstance(probe, type) and callable(getattr(probe, "reducer", None))
    return probe.reducer(model) if makes_one else probe


def _present(name: str, probe: Any, run: Run) -> Result:
    run = replace(run, sites=[site.name for site, _ in run.plan.readers[name].requests])
    results = {}
    for group, state in run.states[name].items():
        shown = probe.present(state, run) if hasattr(probe, "present") else state
        results[group] = shown if isinstance(shown, Result) else from_state(shown, run.sites)
    result = results[None] if run.plan.groupby is None else grouped(results, run.plan.groupby)
    settings = probe.settings() if callable(getattr(probe, "settings", None)) else {}
    result.name, result.meta = name, {**run.provenance(), "settings": settings, **result.meta}
    return run.annotated(result)
