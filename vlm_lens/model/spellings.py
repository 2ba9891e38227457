"""A sweep's result for an answer with several spellings, each of which had a pass of its own."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor

Entry = tuple[str, dict[str, Tensor]]  # a sample's id, and what one pass measured
MUCH_LIKELIER = math.log(10)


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
        if float(fields["respelt"]) > given + MUCH_LIKELIER:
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
