"""`vl.dry_run`: jobs, bytes and server memory before anything is sent. Each function takes its twin's arguments.

They need only the model's config and processor, and a few of the photos.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from vlm_lens.adapters.sites import Selector
from vlm_lens.concepts import run as study
from vlm_lens.concepts.causal.questions import causal_settings
from vlm_lens.concepts.presets import Preset
from vlm_lens.concepts.search.budget import Budget, causal_note, causal_stages
from vlm_lens.concepts.search.remote import map_bytes, search_note
from vlm_lens.concepts.settings import choose_sites, make_arms
from vlm_lens.data.examples import example_photos
from vlm_lens.data.labelled import LabelledData
from vlm_lens.data.preflight import readable_samples
from vlm_lens.data.samples import Columns, Folder, Prompt, Sample, as_samples
from vlm_lens.engine.edit import as_edits
from vlm_lens.errors import InputError, VLMLensError
from vlm_lens.lens import methods
from vlm_lens.lens import remote as fitting
from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM, require_model
from vlm_lens.model.probing import plan_probes
from vlm_lens.remote import rehearsal, shipping
from vlm_lens.remote.estimate import MEASURED, Estimate, Photos, StageCost, readable
from vlm_lens.remote.jobs import make_task
from vlm_lens.remote.settings import Remote

__all__ = ["dissect", "fit_transport", "probe"]


def probe(
    model: HookedVLM,
    data: Any,
    probes: Any,
    prompt: Prompt | None = None,
    *,
    edits: Iterable[Any] = (),
    generate: dict[str, Any] | None = None,
    batch_size: int = 1,
    groupby: str | None = None,
    limit: int | None = None,
    early_stop: bool = True,
    progress: bool = True,
    skip_unreadable: bool = False,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> Estimate:
    """For `model.probe`. It also checks that the probes can travel, and runs them once on noise."""
    remote = _remote(model)
    samples, photos = _photos(model, data, prompt, limit, skip_unreadable, columns, image_folder)
    options = Options(edits=[*model.edits, *as_edits(edits)], generate=generate)
    plan = plan_probes(model, data, probes, options)[-1]
    carried = len(shipping.compressed(make_task(model.runner.client, plan)))
    each, notes = photos.a_job(remote, carried), []
    try:
        states, working = rehearsal.one_sample(model, plan, model.adapter.prepare(samples[0]).tokens)
    except VLMLensError:
        raise
    except Exception as error:
        raise InputError(f"A probe fails on noise, so its size can't be foreseen: {error!r}") from error
    held = reply = 0
    for name, groups in states.items():
        reducer, state = plan.readers[name].reducer, groups[None]
        size = rehearsal.size_after(reducer, state, each)
        shrinks = each == photos.number and plan.readers[name].exports
        held, reply = held + size, reply + (0 if shrinks else size)
        if shrinks:
            notes.append(
                f"{name} is finished on the server, and its reply, at most {readable(size)}, isn't counted."
            )
    if groupby:
        notes.append(f"Replies and memory are for one value of {groupby!r}.")
    stage = photos.stage("Probes", remote, carried, reply, 2 * held + working)
    return _estimate(remote, [stage], notes)


def fit_transport(
    model: HookedVLM,
    photos: Any,
    method: str | None = None,
    sites: Selector | None = None,
    *,
    prompt: Prompt | None = None,
    sweeps: int = 2,
    seed: int = 0,
    batch_size: int = 1,
    limit: int | None = None,
    progress: bool = True,
    skip_unreadable: bool = False,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> Estimate:
    """For `vl.fit_transport`."""
    remote = _remote(model)
    _, measured = _photos(model, photos, prompt, limit, skip_unreadable, columns, image_folder)
    fit = _fitting(model, [method or methods.default_method(model)], sites, measured.number, sweeps)
    return _estimate(remote, fitting.stages(fit, remote, measured), _gradient_notes(fit))


def dissect(
    model: HookedVLM,
    data: LabelledData | Preset,
    *,
    sites: Selector | None = None,
    transports: Any = None,
    plain: bool = False,
    untiled: bool = True,
    skip_unreadable: bool = False,
    skip_copies: bool = False,
    causal: bool = False,
    **settings: Any,
) -> Estimate:
    """For `vl.dissect`. A preset in place of the data gives its numbers of photos, of the example photos' size."""
    for name in ("out", "store", "memory", "batch_size", "overwrite", "progress"):  # which cost nothing there
        settings.pop(name, None)
    test, settings = causal_settings(causal, settings)
    remote, chosen, adapter = (
        _remote(model),
        study.checked_settings(settings, plain, transports),
        model.adapter,
    )
    if isinstance(data, Preset):
        sizes, images = (
            (data.fit_photos, data.heldout_photos, data.concepts),
            [s.images for s in example_photos()],
        )
    else:
        if skip_unreadable or skip_copies:
            data = data.validate(skip_unreadable=skip_unreadable, skip_copies=skip_copies)
        sizes = (len(data.fit), len(data.heldout), len(data.concepts))
        images = [photo.image() for photo in data.fit[:MEASURED]]
    if not all(sizes):
        raise InputError("The study needs at least one fitting photo and one held-out photo.")
    with model.adapter.processing({**(adapter.untiled if untiled else {}), **adapter.processor_kwargs}):
        photos = Photos.measure(model.adapter, [Sample(image, chosen.prompt) for image in images], sizes[0])
    names = methods.patch_sites(model, choose_sites(model.sites, sites))
    sources = study.transport_sources(model, names, transports, plain)
    fit = _fitting(model, [s for s in sources.values() if isinstance(s, str)], names, sizes[0], chosen.sweeps)
    where, maps, scorings = {}, {}, set()
    for name, one in sources.items():
        where[name] = fit.methods[one] if isinstance(one, str) else one.sites
        scorings.add(methods.scoring(one) if isinstance(one, str) else one.scoring)
        for site in where[name]:
            maps[site, name] = (
                fitting.map_bytes(fit, one, site) if isinstance(one, str) else map_bytes(one, site)
            )
    budget = Budget(model, remote, photos, *sizes[1:], maps, scorings != {"logits"})
    arms = make_arms(names, where, chosen)
    exact = budget.is_exact(arms)
    stages = [*fitting.stages(fit, remote, photos), *budget.stages(arms, exact)]
    about = (
        f"{len(names)} sites, {sizes[2]} concepts, {sizes[0]:,} fitting and {sizes[1]:,} held-out photos of "
        f"{readable(photos.bytes_each)} each. The transports take {readable(sum(maps.values()))}."
    )
    notes = [about, search_note("exact" if exact else "pool"), *_gradient_notes(fit)]
    if test:
        test = test.at(model, study.main_sites(model, names, sources))
        stages += causal_stages(model, remote, test, photos, *sizes[1:])
        notes.append(causal_note(test, *sizes[1:]))
    return _estimate(remote, stages, notes)


def _remote(model: HookedVLM) -> Remote:
    require_model(model)
    if not isinstance(model.remote, Remote):
        raise InputError(
            "A dry run plans remote work. Load the model with remote=True, which sends nothing yet."
        )
    return model.remote


def _photos(
    model: HookedVLM,
    data: Any,
    prompt: Prompt | None,
    limit: int | None,
    skip_unreadable: bool,
    columns: Columns | None,
    image_folder: Folder | None,
) -> tuple[list[Sample], Photos]:
    if skip_unreadable:
        readable_ones = readable_samples(data, prompt, limit, columns=columns, image_folder=image_folder)
        samples, total = as_samples(readable_ones)
    else:
        samples, total = as_samples(data, prompt, columns=columns, image_folder=image_folder)
    if total is None and limit is None:
        raise InputError("An iterator's length isn't known. Give it as limit=.")
    number = min(size for size in (total, limit) if size is not None)
    if not (first := list(islice(samples, max(min(number, MEASURED), 0)))):
        raise InputError("There are no samples to plan for.")
    return first, Photos.measure(model.adapter, first, number)


def _fitting(
    model: HookedVLM, wanted: list[str], sites: Selector | None, photos: int, sweeps: int
) -> FitPlan:
    return FitPlan(model, wanted, sites, {str(number): "" for number in range(photos)}, sweeps=sweeps)


def _gradient_notes(fit: FitPlan) -> list[str]:
    note = "Gradients need a trusted server, and memory for the backward pass, which isn't counted."
    return [note] if fit.jacobian() else []


def _estimate(remote: Remote, stages: list[StageCost], notes: list[str]) -> Estimate:
    if (memory := max((stage.memory for stage in stages), default=0)) > remote.server_bytes:
        notes.append(f"A job needs {readable(memory)}, which is more than server_bytes. Use fewer sites.")
    if (size := max((max(s.up, s.down) // s.jobs for s in stages), default=0)) > remote.job_bytes:
        notes.append(
            f"Some jobs move {readable(size)} one way, which is more than job_bytes. Use fewer sites."
        )
    return Estimate(stages, notes)
