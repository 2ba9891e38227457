"""Other samples' tokens, as the source of mean and resample ablation and of steering."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlm_lens.adapters.sites import Selector, listed
from vlm_lens.data.samples import Prompt
from vlm_lens.edits.on_server.gathering import Pool
from vlm_lens.edits.on_server.selections import Everything
from vlm_lens.edits.targets import VISUAL, Numbers, Target, find_target
from vlm_lens.engine.plan import Kinds
from vlm_lens.errors import InputError
from vlm_lens.model.batch_size import BatchSize
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.identity import difference
from vlm_lens.model.run import reduce

POOL = 256


@dataclass(repr=False, eq=False)
class Recording:
    """Made by `record`. By site, `mean` is over all the photos' tokens, and `pool` is a random sample of them."""

    mean: dict[str, Tensor]
    pool: dict[str, Tensor]
    samples: int
    fingerprint: str
    identity: dict[str, Any]
    visual: bool = True  # whether it is of visual tokens alone

    @property
    def described(self) -> str:
        """For the names of the edits that are made of it."""
        return f"{self.samples} sample(s), {self.fingerprint}"

    def __repr__(self) -> str:
        return f"Recording({self.described}, at {listed(list(self.mean))})"


def record(
    model: HookedVLM,
    photos: Any,
    sites: Selector | None = None,
    *,
    prompt: Prompt | None = None,
    tokens: Kinds | None = None,
    positions: Numbers | None = None,
    pool: int = POOL,
    seed: int = 0,
    batch_size: BatchSize = "auto",
    limit: int | None = None,
    progress: bool = True,
) -> Recording:
    """Runs the photos once, for `ablate(source=...)` or `steer`.

    It takes visual tokens, or the `tokens` or `positions` that are given as for `ablate`. `pool` of them a site are
    kept for resampling.
    """
    target = find_target(model, None, sites, tokens, positions)
    if pool < 1:
        raise InputError(f"pool must be at least 1, not {pool}.")
    options = Options(
        prompt=prompt,
        edits=list(model.edits),
        batch_size=batch_size,
        limit=limit,
        progress=progress,
        label="Recording",
    )
    return _record(model, photos, target, options, pool, seed)


def as_recording(
    model: HookedVLM, source: Any, target: Target, prompt: Prompt | None, seed: int = 0, progress: bool = True
) -> Recording:
    """A recording that has the target's sites: the one given, or that of these samples."""
    if not isinstance(source, Recording):
        options = Options(prompt=prompt, edits=list(model.edits), progress=progress, label="Recording")
        return _record(model, source, target, options, POOL, seed)
    if missing := [name for name in target.sites if name not in source.mean]:
        raise InputError(f"{source} lacks {missing[0]}. Record it at the sites that you will edit.")
    if reason := difference(source.identity, model.identity):
        raise InputError(f"{source} was made for another model ({reason}). Record it again.")
    return source


def _record(model: HookedVLM, data: Any, target: Target, options: Options, pool: int, seed: int) -> Recording:
    names = target.sites
    chosen = None if target.tokens == VISUAL else target.positions or Everything()
    run = reduce(model, data, {"tokens": Pool(names, pool, seed, target.tokens, chosen)}, options)
    state = run.states["tokens"][None]
    means = {site: (state[site]["sum"] / state[site]["count"]).float() for site in names}
    pools = {site: state[site]["pool"] for site in names}
    fingerprint = run.provenance()["data_fingerprint"]
    visual = chosen is None or all(model.sites[name].space != "sequence" for name in names)
    return Recording(means, pools, len(run.samples), fingerprint, model.identity, visual)
