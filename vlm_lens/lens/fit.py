"""`vl.fit_transport`: from photos to a transport."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.photos import pixel_hash
from vlm_lens.data.photos.copies import signature
from vlm_lens.data.preflight import checked_samples
from vlm_lens.data.samples import Columns, Folder, Prompt, Sample, sample_name
from vlm_lens.errors import InputError, PhotoError, TransportError
from vlm_lens.lens import methods
from vlm_lens.lens.fit_plan import FitPlan
from vlm_lens.lens.transport import Transport
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM, require_model
from vlm_lens.model.memory import out_of_memory
from vlm_lens.model.parts import OWN_PROMPTS
from vlm_lens.model.run import reduce

RECORD_BYTES = 2**31  # of activations held from the gradients' pass, to spare the model a second one
LESS_MEMORY = (
    "Lower batch_size, fit fewer sites at a time (Transport.join puts them together), load the model with "
    "untiled=True, or use a method that needs no gradients: 'blend_forward' or 'ridge'."
)


class Shown(NamedTuple):
    """What a transport records of the photos or frames of one sample."""

    hashes: list[str]
    signatures: list[str]


@out_of_memory("fitting a transport", LESS_MEMORY)
def fit_transport(
    model: HookedVLM,
    photos: Any = None,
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
) -> Transport:
    """Fit one affine map for each site, from a patch's activation to the last block's output. It uses no labels.

    Args:
        model: The model whose activations are mapped.
        photos: Anything that `model.probe` takes. 'identity' needs none.
        method: identity, ridge, jacobian, tuned, blend or blend_forward. The default is blend, or jacobian in
            a layer-wise model. Only jacobian, tuned and blend need gradients.
        sites: Names or globs. The default is about eight, from the vision tower to the last block.
        prompt: For the samples that have none of their own.
        sweeps: Each takes d_model backward passes in all. More give a Jacobian with less noise.
        seed: For the Jacobian's random directions, and for training 'tuned'.
        batch_size: How many samples run at a time.
        limit: Use only the first so many samples.
        progress: Whether to show progress bars.
        skip_unreadable: Leave out photos that can't be read, and list them in `meta["skipped"]`.
        columns: The role of each field of a question file or table, as for `model.probe`.
        image_folder: Where the photos that a question file names are.

    Returns:
        The maps, with a record of the model, the settings and the photos.

    Raises:
        TransportError: If the method can't be fitted at these sites, or on this model.
        InputError: If there are no photos, or a sample has none or can't be read.
    """
    require_model(model)
    method = methods.default_method(model) if method is None else method
    if method == "tuned" and getattr(model, "remote", None) is not None:
        raise TransportError(
            "'tuned' trains through the model's head, so it needs the weights here. Use 'ridge'."
        )
    for site in methods.patch_sites(model, sites) if sites is not None else ():
        if reason := methods.obstacle(model, method, site):
            raise TransportError(reason)
    samples = []
    if method != "identity":
        given, _ = checked_samples(
            [] if photos is None else photos,
            prompt,
            limit=limit,
            skip_unreadable=skip_unreadable,
            check=model.adapter.check_prompt,
            columns=columns,
            image_folder=image_folder,
        )
        samples = _named(given)
    shown, skipped = _read(model, samples, skip_unreadable)
    samples = [sample for sample in samples if sample.id in shown]
    hashes = {name: one.hashes for name, one in shown.items()}
    signatures = [text for one in shown.values() for text in one.signatures]
    fit = FitPlan(model, [method], sites, hashes, _prompt(samples), seed, sweeps, signatures)
    run = _fit_here if getattr(model, "remote", None) is None else _fit_remotely
    transport = run(fit, samples, Options(batch_size=batch_size, progress=progress))[method]
    if skip_unreadable:
        transport.meta["skipped"] = skipped
    return transport


def _fit_here(fit: FitPlan, samples: list[Sample], options: Options) -> dict[str, Transport]:
    def run(label: str, **reducers: Any) -> dict[str, Any]:
        states = reduce(fit.model, samples, reducers, replace(options, label=label)).states
        return {name: groups[None] for name, groups in states.items()}

    gradients = None
    if jacobian := fit.jacobian():
        keep = fit.regresses and _record_bytes(fit, samples) <= RECORD_BYTES
        states = run("Taking gradients", jacobian=jacobian, **({"records": fit.records()} if keep else {}))
        gradients = states["jacobian"]
        if keep:
            return fit.solve(gradients, (record for _, record in states["records"]))
    sums = fit.sums(gradients)
    solved = sums.export(run("Fitting", sums=sums)["sums"]) if sums else None
    return fit.transports(gradients, solved)


def _fit_remotely(fit: FitPlan, samples: list[Sample], options: Options) -> dict[str, Transport]:
    from vlm_lens.lens import remote

    def run(label: str, reducer: Any) -> Any:
        done = reduce(fit.model, samples, {label: reducer}, replace(options, label=label), export=True)
        return done.states[label][None]

    remote.require_gradients(fit)
    found: dict[str, Transport] = {}
    with nullcontext():
        gradients = run("Taking gradients", sweeps) if (sweeps := fit.jacobian()) else None
        for part in remote.split(fit, fit.model.remote):
            solved = run("Fitting", sums) if (sums := part.sums(gradients)) else None
            for method, transport in part.transports(gradients, solved).items():
                found[method] = found[method].join(transport) if method in found else transport
    return found


def _named(given: Iterable[Sample]) -> list[Sample]:
    """The samples, each with an id of its own. They are listed because the sweeps are shared out beforehand."""
    samples = {}
    for number, sample in enumerate(given):
        name = sample_name(sample) or f"sample {number}"
        while name in samples:
            name = f"{name} ({number})"
        # The gradients are summed over the text, so an answer would bring a label into the fit.
        samples[name] = replace(sample, id=name, answer=None)
    if not samples:
        raise InputError(
            "There are no photos to fit on. Give a folder or a list; an iterator works only once."
        )
    return list(samples.values())


def _read(
    model: HookedVLM, samples: list[Sample], skip_unreadable: bool
) -> tuple[dict[str, Shown], dict[str, str]]:
    """By id: what each sample that can be read shows, and what is wrong with each of the others."""
    shown = {}
    skipped = {}
    for sample in samples:
        try:
            shown[str(sample.id)] = _shown(model, sample)
        except PhotoError as error:
            if not skip_unreadable:
                raise
            skipped[str(sample.id)] = str(error)
    if skipped and not shown:
        raise PhotoError(f"None of the {len(samples)} photo(s) can be read. {next(iter(skipped.values()))}")
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped)} of {len(samples)} sample(s) whose photos can't be read, such as "
            f"{next(iter(skipped))}. The transport's meta['skipped'] lists them.",
            stacklevel=4,
        )
    return shown, skipped


def _shown(model: HookedVLM, sample: Sample) -> Shown:
    item = model.adapter.prepare(sample)  # which also refuses a bad sample before the long part
    if not item.photos:
        raise InputError(f"{sample.id} has no photo, so a transport can't be fitted on it. Leave it out.")
    photos = [frame for clip in item.videos for frame in clip.frames] or item.photos
    return Shown(list(map(pixel_hash, photos)), list(map(signature, photos)))


def _prompt(samples: list[Sample]) -> Prompt | None:
    prompts = [sample.prompt for sample in samples]
    if all(isinstance(prompt, str) and prompt == prompts[0] for prompt in prompts):
        return prompts[0] if prompts else None
    return OWN_PROMPTS


def _record_bytes(fit: FitPlan, samples: list[Sample]) -> int:
    """Judged from the first sample."""
    cells = len(fit.model.adapter.prepare(samples[0]).tokens.patches["visual"])
    width = sum(fit.model.sites[site].width or 0 for site in fit.stored_sites) + fit.model.adapter.d_model
    return 4 * cells * width * len(samples)
