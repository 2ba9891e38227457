"""A run from end to end: samples into batches, batches through a runner, states into results."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.adapters.tokens import ANSWER
from vlm_lens.data.samples import Prompt, Sample, as_samples
from vlm_lens.errors import InputError
from vlm_lens.hooks.plan import Plan, States
from vlm_lens.hooks.planning import make_plan
from vlm_lens.results.build import from_state, grouped
from vlm_lens.results.collection import Results
from vlm_lens.results.files import versions
from vlm_lens.results.previews import Preview, preview
from vlm_lens.results.result import Result

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM

MAX_PREVIEWS = 16
OWN_PROMPTS = "(each sample's own)"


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


@dataclass
class Run:
    """What presentation may know. `sites` are those of the probe at hand, in forward order."""

    model: HookedVLM
    plan: Plan
    options: Options
    states: States = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # of the samples' content
    previews: dict[str, list[Preview]] = field(default_factory=dict)  # of the first samples' photos
    prompt: Any = None  # the one that all samples had
    forced: int = 0  # how many samples end in a forced answer

    def provenance(self) -> dict[str, Any]:
        return {
            "model": {name: value for name, value in self.model.identity.items() if name != "weights"},
            "dtype": str(self.model.hf_model.dtype).removeprefix("torch."),
            "processor_kwargs": self.model.adapter.processor_kwargs,
            "prompt": self.prompt,
            "samples": len(self.keys),
            "data_fingerprint": f"{sum(self.keys) % 2**64:016x}",  # a sum, so order doesn't matter
            "edits": [repr(edit) for edit in self.options.edits],
            "hooks": list(self.model.list_hooks(dir="fwd")),
            "generate": self.plan.generate,
            "groupby": self.plan.groupby,
            "versions": versions(),
        }


def probe(model: HookedVLM, data: Any, probes: Any, options: Options) -> Results:
    named = _named(probes)
    run = reduce(model, data, reducers_of(model, named), options, export=True)
    return Results({name: _present(name, probe, run) for name, probe in named.items()})


def reduce(
    model: HookedVLM, data: Any, reducers: Mapping[str, Any], options: Options, export: bool = False
) -> Run:
    """The reducers' states, in `.states[name][group]`; the group is None without `groupby`."""
    for name, value in (("batch_size", options.batch_size), ("limit", options.limit)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")
    plan = make_plan(
        model.sites, reducers, options.edits, options.generate, options.groupby, options.early_stop
    )
    run = Run(model, plan, options)
    samples, total = as_samples(data, options.prompt)
    if options.limit:
        total = options.limit if total is None else min(total, options.limit)
    with tqdm(total=total, desc=options.label, unit="sample", disable=not options.progress) as bar:
        if model.remote:
            model.runner.tell = bar.set_postfix_str
        batches = _batches(run, islice(samples, options.limit))
        run.states = model.runner.run(plan, batches, bar.update, export)
    if not run.keys:
        raise InputError("There are no samples to probe. An iterator can be used only once.")
    return run


def _batches(run: Run, samples: Iterator[Sample]) -> Iterator[Batch]:
    adapter, names = run.model.adapter, dict[str, int]()
    # Sampling draws for a whole batch at once, which would tie a reply to its neighbours.
    size = 1 if run.plan.generate and run.plan.generate["do_sample"] else run.options.batch_size
    items: list[Prepared] = []
    for sample in samples:
        item = adapter.prepare(sample)
        run.prompt = sample.prompt if not run.keys or _same(sample.prompt, run.prompt) else OWN_PROMPTS
        _register(run, item, names)
        if items and adapter.batch_key(item) != adapter.batch_key(items[0]):
            yield run.model.collate(items)
            items = []
        items.append(item)
        if len(items) == size:
            yield run.model.collate(items)
            items = []
    if items:
        yield run.model.collate(items)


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
    run.forced += int(tokens.roles[-1]) == ANSWER
    wanted = any(getattr(reader.reducer, "wants_photos", False) for reader in run.plan.readers.values())
    if wanted and len(run.previews) < MAX_PREVIEWS:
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
    if run.forced and run.plan.readers[name].needs_generation:
        result.notes.append(
            f"{run.forced} sample(s) have a forced answer, so the generated tokens are what the model writes after "
            "it. To follow the model's own answer, rename or drop the 'answer' field."
        )
    if hooks := result.meta["hooks"]:
        result.notes.append(
            f"Measured with hooks on at {hooks[0]}. model.reset_hooks() removes leftover ones."
        )
    for note in result.notes:
        warnings.warn(f"{name}: {note}", stacklevel=5)
    return result
