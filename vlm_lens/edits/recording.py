"""Other photos' visual tokens, as the source of mean and resample ablation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlm_lens.adapters.sites import Selector, listed
from vlm_lens.data.samples import Prompt
from vlm_lens.edits.making import token_sites
from vlm_lens.edits.on_server.gathering import Pool
from vlm_lens.errors import InputError
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.run import reduce


@dataclass(repr=False, eq=False)
class Recording:
    """Made by `record`. By site, `mean` is over all the photos' tokens, and `pool` is a random sample of them."""

    mean: dict[str, Tensor]
    pool: dict[str, Tensor]
    samples: int
    fingerprint: str
    identity: dict[str, Any]

    def __repr__(self) -> str:
        return f"Recording({self.samples} sample(s), {self.fingerprint}, at {listed(list(self.mean))})"


def record(
    model: HookedVLM,
    photos: Any,
    sites: Selector | None = None,
    *,
    prompt: Prompt | None = None,
    pool: int = 256,
    seed: int = 0,
    batch_size: int = 1,
    limit: int | None = None,
    progress: bool = True,
) -> Recording:
    """Runs the photos once, for `ablate(source=...)`. `pool` tokens a site are kept for resampling."""
    names = token_sites(model, sites)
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
    run = reduce(model, photos, {"tokens": Pool(names, pool, seed)}, options)
    state = run.states["tokens"][None]
    means = {site: (state[site]["sum"] / state[site]["count"]).float() for site in names}
    pools = {site: state[site]["pool"] for site in names}
    return Recording(means, pools, len(run.samples), run.provenance()["data_fingerprint"], model.identity)
