"""`model.sweep` on the client: runs the plan, and makes a result of its state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from vlm_lens.engine.sweep_pass import PLACES
from vlm_lens.model.feeding import Options
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.model.run import Run, measure
from vlm_lens.model.state import unchanged
from vlm_lens.model.sweep_plan import Sweep, plan_sweep
from vlm_lens.results.build import measured
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike

HALF_PRECISION = (
    "The model runs in half precision, whose rounding in every layer can move a log-probability by about 0.1. "
    "Smaller exact effects may be noise: load it as float32, or use method='attribution'."
)
Entry = tuple[str, dict[str, Tensor]]  # a sample's id, and what one pass measured
MUCH_LIKELIER = math.log(10)
NEVER_SAID = math.log(1e-3)  # a spelling below this is no more the model's own than any other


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


def _present(done: Run, settings: Sweep, sites: list[str]) -> Result:
    model = done.model
    answers = [one.answers for one in done.samples]
    samples = by_sample(done.states["sweep"][None], answers)
    state = [summed(entries, linear=settings.method == "attribution") for entries in samples]
    part = "head" if "head" in settings.by else "patch"
    dims: dict[str, Any] = {"effect": ("edit", "site", part), "baseline": (), "token_id": ()}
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
            **{name: getattr(settings, name) for name in ("by", "method", "strength", "window")},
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
