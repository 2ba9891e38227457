"""Steering by a difference of means."""

from __future__ import annotations

from typing import Any

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import Prompt
from vlm_lens.edits.making import called, number
from vlm_lens.edits.on_server.changes import Shift
from vlm_lens.edits.on_server.selections import Selection
from vlm_lens.edits.recording import as_recording
from vlm_lens.edits.targets import Heads, Numbers, find_target
from vlm_lens.engine.edit import Edit
from vlm_lens.engine.plan import Kinds
from vlm_lens.errors import InputError
from vlm_lens.model.hooked_vlm import HookedVLM


def steer(
    model: HookedVLM,
    toward: Any,
    away: Any,
    where: Selection | None = None,
    sites: Selector | None = None,
    *,
    strength: float = 1.0,
    prompt: Prompt | None = None,
    tokens: Kinds | None = None,
    positions: Numbers | None = None,
    heads: Heads | None = None,
) -> Edit:
    """Adds `strength` times the difference between two groups' mean activations, each site's own.

    Args:
        model: From `vl.load` or `vl.wrap`.
        toward: Samples that show what is wanted, which are run now, or their `record`. A recording may be of other
            tokens than those that are steered.
        away: The same for the samples that they are set against.
        where: The visual tokens to steer; all by default. The means are always over all of a photo's.
        sites: By default, wherever the photo enters the language model. Along the residual stream, the shifts at
            several sites add up.
        strength: At 1, a token at `away`'s mean moves to `toward`'s.
        prompt: For samples without their own.
        tokens: As for `ablate`. With "last", each token of a reply is steered as it is chosen.
        positions: As for `ablate`.
        heads: As for `ablate`.

    Raises:
        InputError: If the groups have the same means, or a recording lacks a site.

    Example:
        ```python
        to_dog = vl.edits.steer(model, dog_photos, cat_photos, strength=2)
        model.generate(model.prepare("cat.jpg", "What animal is this?"), edits=to_dog)
        ```
    """
    strength = number("strength", strength)
    target = find_target(model, where, sites, tokens, positions, heads)
    wanted = as_recording(model, toward, target, prompt)
    unwanted = as_recording(model, away, target, prompt)
    shifts = {site: wanted.mean[site] - unwanted.mean[site] for site in target.sites}
    if not any(shift.any() for shift in shifts.values()):
        raise InputError(
            f"Both groups have the same mean at {target.sites[0]}, so there is no direction to steer in. Choose "
            "tokens that come after what the groups differ in, or a later site."
        )
    groups = {"toward": wanted.described, "away": unwanted.described}
    name = called("steer", where, **groups, strength=strength, **target.named)
    edit = target.make_edit(model, name, Shift(target.chosen, shifts, strength))
    edit.identity = wanted.identity
    return edit
