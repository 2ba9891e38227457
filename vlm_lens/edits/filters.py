"""Low- and high-pass filters of the grid of visual tokens."""

from __future__ import annotations

from vlm_lens.adapters.sites import Selector
from vlm_lens.edits.making import called, made, number, token_sites
from vlm_lens.edits.on_server.changes import Filter
from vlm_lens.edits.on_server.selections import Selection
from vlm_lens.edits.regions import as_selection
from vlm_lens.engine.edit import Edit
from vlm_lens.errors import InputError
from vlm_lens.model.hooked_vlm import HookedVLM

HIGHEST = 0.71  # a chequerboard's frequency, the square root of a half, rounded up


def low_pass(
    model: HookedVLM, cutoff: float, where: Selection | None = None, sites: Selector | None = None
) -> Edit:
    """Keeps spatial frequencies up to `cutoff`, in cycles a token, in each tile's or frame's grid.

    0 leaves each grid's mean, 0.5 is stripes one token wide, and 0.71 keeps everything. The Fourier probe's
    curve has this scale as its coordinate `cutoff`; its `frequency` is √2 times as large.
    """
    change = Filter(as_selection(where), _cutoff(cutoff), HIGHEST)
    return made(model, called("low_pass", cutoff, where), change, token_sites(model, sites))


def high_pass(
    model: HookedVLM,
    cutoff: float,
    where: Selection | None = None,
    sites: Selector | None = None,
    *,
    keep_mean: bool = True,
) -> Edit:
    """Keeps what `low_pass` removes, and the mean, without which tokens no longer look like an image's at all."""
    change = Filter(as_selection(where), 0 if keep_mean else -1, _cutoff(cutoff))
    name = called("high_pass", cutoff, where, keep_mean=keep_mean)
    return made(model, name, change, token_sites(model, sites))


def _cutoff(cutoff: float) -> float:
    if not 0 <= number("cutoff", cutoff) <= HIGHEST:
        raise InputError(
            f"cutoff is in cycles a token, from 0 to {HIGHEST}, not {cutoff}. From a Fourier result, take the "
            "coordinate 'cutoff', not 'frequency'."
        )
    return cutoff
