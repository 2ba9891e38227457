"""Edits that replace tokens: with zeros, a mean, random other tokens, or those of another photo."""

from __future__ import annotations

from typing import Any

from PIL import Image

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import DEFAULT_PROMPT, Prompt, Sample, as_samples
from vlm_lens.edits.making import called, made, token_sites
from vlm_lens.edits.on_server.changes import Ablate, Patch
from vlm_lens.edits.on_server.gathering import Whole
from vlm_lens.edits.on_server.selections import Selection
from vlm_lens.edits.recording import Recording, record
from vlm_lens.edits.regions import as_selection
from vlm_lens.engine.edit import Edit
from vlm_lens.engine.plan import Kinds, token_kinds
from vlm_lens.errors import InputError
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.run import reduce

METHODS = ("mean", "zero", "resample")
BLANK_SIZE = (224, 224)


def ablate(
    model: HookedVLM,
    where: Selection | None = None,
    sites: Selector | None = None,
    *,
    method: str = "mean",
    source: Any = None,
    seed: int = 0,
) -> Edit:
    """Replaces visual tokens: by default all of them, wherever they enter the language model.

    method  "mean", "zero", or "resample", which puts a random token in each one's place
    source  photos, or their `record`, from which the mean and the random tokens come. Without it they come from
            the photo's tokens that aren't chosen, or with no `where` from a plain grey photo, which is run now
    """
    names = token_sites(model, sites)
    chosen = as_selection(where)
    if method not in METHODS:
        raise InputError(f"method is 'mean', 'zero' or 'resample', not {method!r}.")
    if source is not None and method == "zero":
        raise InputError("Zero ablation takes no source. Leave it out, or use method='mean'.")
    values = shown = None
    blank = source is None and where is None and method != "zero"
    if blank:
        source = _record_blank(model, names, seed)
    if source is not None:
        source = source if isinstance(source, Recording) else record(model, source, names, seed=seed)
        if missing := [name for name in names if name not in source.mean]:
            raise InputError(f"{source} lacks {missing[0]}. Record it at the sites that you will ablate.")
        values = {name: source.mean[name][None] if method == "mean" else source.pool[name] for name in names}
        shown = "a grey photo" if blank else f"{source.samples} sample(s), {source.fingerprint}"
    name = called("ablate", where, method=method, source=shown, seed=seed if method == "resample" else None)
    edit = made(model, name, Ablate(chosen, method, values, seed, same_draws=blank), names)
    edit.identity = source and source.identity
    return edit


def _record_blank(model: HookedVLM, sites: list[str], seed: int) -> Recording:
    """Tokens that show nothing. The photo's own mean still tells what is in it, and zeros derail the model."""
    adapter = model.adapter
    edits = model.edits
    model.edits = ()  # they may suit only the user's own photos
    try:
        with adapter.processing({**adapter.processor_kwargs, **adapter.untiled}):
            return record(model, Image.new("RGB", BLANK_SIZE, "grey"), sites, seed=seed, progress=False)
    finally:
        model.edits = edits


def patch(
    model: HookedVLM,
    source: Any,
    where: Selection | None = None,
    sites: Selector | None = None,
    *,
    prompt: Prompt | None = None,
    tokens: Kinds = "image",
) -> Edit:
    """Puts in the activations of another photo, which is run now. By default that swaps the whole photo.

    source  a photo, a list of photos for one prompt, or a `vl.Sample`; its tokens must lie as the target's do
    prompt  the source's; it is asked for wherever the patched tokens have seen text
    tokens  other kinds than "image", such as "last", patch the text
    """
    kinds = token_kinds(tokens)
    names = token_sites(model, sites, visual=kinds == ("image",))
    if "generated" in kinds or (sites is None and kinds != ("image",)):
        raise InputError(
            "To patch text, name the sites, such as 'blocks.10.hook_resid_post', and tokens of the prompt."
        )
    chosen = None if where is None else as_selection(where)
    sample = next(as_samples([source if isinstance(source, Sample | dict) else Sample(source)], prompt)[0])
    defaulted = prompt is None and sample.prompt is DEFAULT_PROMPT
    both_ways = model.adapter.prompt_both_ways
    if kinds != ("image",) and defaulted:
        raise InputError("To patch text, give the source's prompt=.")
    options = Options(edits=list(model.edits), progress=False)
    ((name, found),) = reduce(model, [sample], {"rows": Whole(names, kinds, both_ways)}, options).states[
        "rows"
    ][None]
    later = [
        site.name
        for site in model.sites.select(names)
        if site.name not in model.sites.visual_inputs and "sequence" in (site.space, site.gather)
    ]
    change = Patch(chosen, found, later if defaulted else [], both_ways, kinds == ("last",))
    edit = made(model, called("patch", name, where), change, names, kinds)
    edit.identity = model.identity
    return edit
