"""`model.sweep` on the client: from edits to a plan of stages, and from its state to a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.answers import check_given
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Sites
from vlm_lens.engine.edit import Edit, as_edits, plan_edit, plan_edits
from vlm_lens.engine.plan import Plan, PlannedEdit, Request, make_plan, with_earlier
from vlm_lens.engine.reducers import Reducer
from vlm_lens.engine.sweep_pass import PLACES, EditEffect, Score, SweepPlan, Varied
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.feeding import Options
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.model.run import Run, check_options, measure
from vlm_lens.model.state import unchanged
from vlm_lens.results.build import measured
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike

METHODS = ("exact", "attribution")
HALF_PRECISION = (
    "The model runs in half precision, whose rounding in every layer can move a log-probability by about 0.1. "
    "Smaller exact effects may be noise: load it as float32, or use method='attribution'."
)
Entry = tuple[str, dict[str, Tensor]]  # a sample's id, and what one pass measured
MUCH_LIKELIER = math.log(10)
NEVER_SAID = math.log(1e-3)  # a spelling below this is no more the model's own than any other


@dataclass
class Sweep:
    """The arguments of `HookedVLM.sweep` that say what is measured."""

    edits: Any
    by: Sequence[str]
    method: str
    strength: float
    objective: Callable[..., Tensor] | None

    def __post_init__(self) -> None:
        self.by = (self.by,) if isinstance(self.by, str) else tuple(self.by or ())
        if not set(self.by) <= {"site", "patch"}:
            raise InputError(f"by is 'site', 'patch', both or (), not {self.by!r}.")
        if self.method not in METHODS:
            raise InputError(f"method is 'exact' or 'attribution', not {self.method!r}.")
        if not isinstance(self.strength, int | float) or not math.isfinite(self.strength):
            raise InputError(f"strength is a number, such as 0.5 for half the change, not {self.strength!r}.")
        if isinstance(self.edits, list | tuple):
            raise InputError("Give one edit, or several to compare as {name: edit}.")
        if not self.named or not all(isinstance(name, str) for name in self.named):
            raise InputError("Give at least one edit, as {name: edit} with text for names.")

    @property
    def named(self) -> dict[str, Edit]:
        given = self.edits if isinstance(self.edits, Mapping) else {"edit": self.edits}
        return dict(zip(given, as_edits(given.values()), strict=True))


def run_sweep(
    model: Hookable, data: Any, settings: Sweep, options: Options, out: PathLike | None, overwrite: bool
) -> Result:
    options = replace(options, label="Sweeping", previews="patch" in settings.by)

    def present(run: Run) -> dict[str, Result]:
        return {"sweep": _present(run, settings, columns)}

    with unchanged():
        plan, columns = plan_sweep(model, settings, options)
        shape = [list(settings.named), isinstance(settings.edits, Mapping), settings.by]
        result: Result = measure(
            model, [plan], data, options, present, itemgetter("sweep"), out, overwrite, (), shape
        )
    return result


def plan_sweep(model: Hookable, settings: Sweep, options: Options) -> tuple[SweepPlan, list[str]]:
    """The plan, and the sites along its result's axis."""
    sites = model.sites
    check_options(model, options, settings.named.values())
    check_given(options.answer)
    swept = [_checked(sites, edit, settings) for edit in settings.named.values()]
    touched = [site for edit in swept for site, _ in edit.requests]
    space = _patch_space(model, touched, settings)
    by_site = "site" in settings.by
    columns = [site.name for site in sites.every if site in touched] if by_site else [""]
    linear = settings.method == "attribution"
    always = plan_edits(options.edits, sites)
    score = Score(model.adapter.final_site.name, settings.objective, own_answers=options.answer is None)
    readers: dict[str, Reducer] = {"score": score}
    stages: list[Plan] = []
    cells = []
    for number, edit in enumerate(swept):
        varied = Varied(edit.name, edit.apply, settings.strength, space)
        if linear or space:
            readers[str(number)] = EditEffect(
                varied, _by_name(edit.requests), "all", linear, settings.objective
            )
        for group in [[request] for request in edit.requests] if by_site else [edit.requests]:
            names = [site.name for site, _ in group]
            cells.append((number, columns.index(names[0]) if by_site else 0, names))
            if not linear:
                stages.append(
                    make_plan(sites, {"score": score}, [*always, PlannedEdit(edit.name, varied, group)])
                )
    hooked = set(model.list_hooks(dir="fwd"))
    for stage in stages:
        stage.skips = _before(sites, {site.name for site in stage.sites} | hooked)
    clean = make_plan(sites, readers, always)
    clean.keeps = {path: last for stage in stages for path, last in stage.skips.items()}
    return SweepPlan([clean, *stages], cells, space, options.batch_size), columns


def _checked(sites: Sites, edit: Edit, settings: Sweep) -> PlannedEdit:
    planned = plan_edit(edit, sites, singly="site" in settings.by)
    # Nothing is generated in a sweep.
    wanted = [
        (site, tuple(kind for kind in kinds if kind != "generated") or kinds)
        for site, kinds in planned.requests
    ]
    apart = all(site.name in sites.visual_inputs or site.is_pattern or site.ungated for site, _ in wanted)
    if "site" not in settings.by and settings.method == "attribution" and len(wanted) > 1 and not apart:
        raise InputError(
            f"The sites of {edit.name!r} feed each other, so attribution would count one change again at each. "
            "Add 'site' to `by`, or use method='exact'."
        )
    return PlannedEdit(edit.name, edit.apply, wanted)


def _by_name(wanted: list[Request]) -> dict[str, tuple[str, ...]]:
    return {site.name: tokens for site, tokens in wanted}


def _patch_space(model: Hookable, sites: list[Site], settings: Sweep) -> str | None:
    """Patches are the language model's visual tokens. Where those have no place, the tower keeps its own."""
    if "patch" not in settings.by:
        return None
    if patterns := [site.name for site in sites if site.is_pattern]:
        raise SiteError(f"{patterns[0]} is an attention pattern, which can be swept only with by='site'.")
    placeless = {site.space in (*model.adapter.placeless, "sequence") for site in sites}
    if "visual" not in model.adapter.placeless or placeless == {True}:
        return "visual"
    if len(placeless) > 1:
        raise SiteError("This model's visual tokens don't follow its tower's patches. Sweep the two apart.")
    return "tower"


def _before(sites: Sites, tapped: set[str]) -> dict[str, str]:
    """The modules that end before any of these sites, each with its last site: the tower, then blocks."""
    order = sites.every
    first = order.index(with_earlier(sites, tapped)[0])
    blocks = {site.module: site.name for site in order[:first] if site.name.endswith("resid_post")}
    blocks.pop(order[first].module, None)  # in context, hook_visual lies on its block's output too
    inside = [site for site in order if sites.tower and f"{site.module}.".startswith(f"{sites.tower}.")]
    if not sites.tower or order.index(inside[-1]) >= first:
        return blocks
    language = {path: name for path, name in blocks.items() if sites[name].part == "language"}
    return {sites.tower: inside[-1].name, **language}


def _present(done: Run, settings: Sweep, sites: list[str]) -> Result:
    model = done.model
    answers = [one.answers for one in done.samples]
    samples = by_sample(done.states["sweep"][None], answers)
    state = [summed(entries, linear=settings.method == "attribution") for entries in samples]
    dims: dict[str, Any] = {"effect": ("edit", "site", "patch"), "baseline": (), "token_id": ()}
    if "patch" in settings.by:
        dims |= {"boxes": ("patch", "corner"), **dict.fromkeys(PLACES, ("patch",))}
    data = measured(state, dims, {"edit": list(settings.named), "site": sites})
    kept = {*settings.by, *["edit"] * isinstance(settings.edits, Mapping)}
    data = data.isel({dim: 0 for dim in dims["effect"] if dim not in kept}, drop=True)
    ids = data["token_id"].to_numpy().tolist()
    meta = {
        **done.provenance(),
        "settings": {
            "edits": {name: repr(edit) for name, edit in settings.named.items()},
            **{name: getattr(settings, name) for name in ("by", "method", "strength")},
            "objective": getattr(settings.objective, "__name__", "objective") if settings.objective else None,
        },
        # What was scored for each sample: its forced answer, or else its likeliest next token.
        "answers": [
            model.tokenizer.decode([token]) if token >= 0 else " or ".join(spelt) or None
            for token, spelt in zip(ids, answers, strict=True)
        ],
    }
    coarse = model.hf_model.dtype.itemsize < 4 and settings.method == "exact"
    notes = [HALF_PRECISION] * coarse + spelling_notes(samples, answers, model.tokenizer)
    result = Result("sweep", data.drop_vars("token_id"), "effect", notes, meta, name="sweep")
    result.photos = done.previews
    return done.annotated(result)


def by_sample(entries: list[Entry], answers: list[list[str]]) -> list[list[Entry]]:
    """Each sample's entries: one for each of its spellings, or one if it has no answer."""
    rest = iter(entries)
    return [list(islice(rest, max(len(spelt), 1))) for spelt in answers]


def summed(entries: list[Entry], linear: bool) -> Entry:
    """The entry for the sum of the spellings' probabilities. `linear` effects are first-order estimates."""
    name, first = entries[0]
    if len(entries) == 1:
        return name, first
    baselines = torch.stack([fields["baseline"] for _, fields in entries]).double()
    effects = torch.stack([fields["effect"] for _, fields in entries], -1).double()
    shares = baselines.softmax(0)
    # Less the same sum for no change, so that an effect of zero stays zero.
    exact = (shares.log() + effects).logsumexp(-1) - shares.log().logsumexp(-1)
    effect = effects @ shares if linear else exact
    return name, {**first, "baseline": baselines.logsumexp(0).float(), "effect": effect.float()}


def spelling_notes(samples: list[list[Entry]], answers: list[list[str]], tokenizer: Any) -> list[str]:
    """A note, if the unedited model would much rather begin some answers in another case or spacing."""
    found = []
    for entries, spelt in zip(samples, answers, strict=True):
        if "first" not in (fields := entries[0][1]):
            continue
        given = max(float(other["first"]) for _, other in entries)
        if float(fields["respelt"]) > max(given + MUCH_LIKELIER, NEVER_SAID):
            found.append(
                (spelt[0], given, tokenizer.decode([int(fields["respelt_id"])]), float(fields["respelt"]))
            )
    if not found:
        return []
    answer, given, other, score = found[0]
    return [
        f"The model would spell the answer otherwise in {len(found)} of {len(samples)} sample(s): {answer!r:.40} "
        f"begins with log p = {given:.3g}, where {other!r} has {score:.3g}. Give its spelling, or a list of "
        "spellings to sum over, as answer=."
    ]
