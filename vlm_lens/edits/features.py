"""Edits of an SAE's features.

With f the features of x, an edit gives x + decode(new f) - decode(f). That keeps the error term, x - decode(f), so
the model sees nothing of the SAE but the change.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from vlm_lens.edits.making import called, made, number
from vlm_lens.edits.on_server.selections import Selection
from vlm_lens.edits.regions import as_selection
from vlm_lens.engine.edit import Edit
from vlm_lens.engine.plan import Kinds, token_kinds
from vlm_lens.errors import InputError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.sae.bound import SAE, coder_for, require_sae, site_for, unit_numbers
from vlm_lens.sae.on_server.changes import FeatureChange, Rescale, Splice


def splice(
    model: HookedVLM,
    sae: SAE,
    change: FeatureChange | None = None,
    where: Selection | None = None,
    *,
    tokens: Kinds = "image",
    error: bool = True,
) -> Edit:
    """Puts the SAE into the model at its site: tokens are encoded, their features changed, and decoded.

    Args:
        model: The model that the edit is for.
        sae: From `vl.sae.load`.
        change: `change(features, ctx)` returns new features for one sample's `[token, feature]`.
        where: The visual tokens to change; by default all.
        tokens: The kinds of token to change, as for `vl.probe`.
        error: Whether what the SAE fails to reconstruct is added back. Without it, the model goes on from the
            reconstruction alone.

    Returns:
        The edit. With the error term and no `change`, it leaves the logits as they were.

    Raises:
        InputError: The SAE was loaded for another model.
    """
    if change is not None and not callable(change):
        raise InputError(f"change is a function of (features, ctx), not {change!r:.60}.")
    apply = Splice(coder_for(model, sae), change, error, _chosen(where, tokens))
    shown = None if change is None else getattr(change, "__name__", type(change).__name__)
    return _made(model, sae, called("splice", sae, shown, where, error=error), apply, tokens)


def ablate_features(
    model: HookedVLM,
    sae: SAE,
    features: int | Sequence[int],
    where: Selection | None = None,
    *,
    tokens: Kinds = "image",
    random: int | None = None,
) -> Edit:
    """Sets features to 0, and keeps the error term. Tokens on which they don't fire stay as they were.

    Args:
        model: The model that the edit is for.
        sae: From `vl.sae.load`.
        features: A feature's number, or several.
        where: The visual tokens to change; by default all.
        tokens: The kinds of token to change, as for `vl.probe`.
        random: A seed, for a control: each token moves just as far, but along a random direction.

    Returns:
        The edit.

    Raises:
        InputError: The SAE has no such feature, or was loaded for another model.
    """
    numbers = unit_numbers(features, require_sae(sae).width, "feature")
    name = called("ablate_features", sae, numbers, where, random=random)
    return _rescaled(model, sae, name, numbers, Rescale(0, 0), where, tokens, random)


def steer_features(
    model: HookedVLM,
    sae: SAE,
    features: int | Sequence[int],
    where: Selection | None = None,
    *,
    to: float | None = None,
    by: float | None = None,
    tokens: Kinds = "image",
    random: int | None = None,
) -> Edit:
    """Sets features `to` an activation, or raises them `by` one, and keeps the error term.

    Both are in the SAE's own units, those of `vl.probes.TopPatches`. The other arguments are those of
    `ablate_features`.
    """
    if (to is None) == (by is None):
        raise InputError("Give one of to= (the features' new activation) and by= (what is added to it).")
    change = Rescale(1, number("by", by)) if to is None else Rescale(0, number("to", to))
    numbers = unit_numbers(features, require_sae(sae).width, "feature")
    name = called("steer_features", sae, numbers, where, to=to, by=by, random=random)
    return _rescaled(model, sae, name, numbers, change, where, tokens, random)


def _rescaled(
    model: HookedVLM,
    sae: SAE,
    name: str,
    features: list[int],
    change: Rescale,
    where: Selection | None,
    tokens: Kinds,
    random: int | None,
) -> Edit:
    if not isinstance(random, Integral | None) or isinstance(random, bool):
        raise InputError(
            f"random is a seed, such as 0, or None for the features' own direction; not {random!r}."
        )
    coder = coder_for(model, sae, features)
    return _made(model, sae, name, Splice(coder, change, True, _chosen(where, tokens), random), tokens)


def _chosen(where: Selection | None, tokens: Kinds) -> Selection | None:
    if where is not None and token_kinds(tokens) != ("image",):
        raise InputError(
            "`where` chooses among visual tokens, so it can't go with other `tokens`. Make two edits."
        )
    return None if where is None else as_selection(where)


def _made(model: HookedVLM, sae: SAE, name: str, apply: Splice, tokens: Kinds) -> Edit:
    edit = made(model, name, apply, [site_for(model, sae, token_kinds(tokens))], tokens)
    edit.identity = sae.identity
    return edit
