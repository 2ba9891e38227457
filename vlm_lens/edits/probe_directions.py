"""The directions of a linear probe's classes, for edits that otherwise take a word's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.sites import Selector, listed
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.results.result import Result

IMAGE = ("image",)


class Directions(NamedTuple):
    """What an edit needs of some words or classes. `source` goes into its name."""

    names: list[str]
    sites: dict[str, tuple[Float[Tensor, "name d"], Tensor]]  # with the centre from which tokens are measured
    tokens: tuple[str, ...]
    identity: dict[str, Any]
    source: dict[str, str]


def class_directions(
    model: HookedVLM, probe: Result, classes: Sequence[Any], sites: Selector | None
) -> Directions:
    """The classes' weights, measured from the mean of the probe's examples."""
    if not isinstance(probe, Result) or probe.kind != "linear_probe":
        raise InputError(f"probe takes the result of vl.probes.LinearProbe, not {probe!r:.60}.")
    data = probe.dataset[["weight", "centre"]]
    data = data.expand_dims([axis for axis in ("site", "label") if axis not in data.dims])
    if extra := set(data.dims) - {"site", "label", "d"}:
        raise InputError(f"This result has a probe for each {extra.pop()}. Choose one with .sel(...).")
    names = [str(name) for name in classes]
    if len(set(names)) < len(names):
        raise InputError(f"Both classes are {names[0]!r}, so there is nothing to swap.")
    known = data["label"].to_numpy().tolist()
    if unknown := [
        name for name in names if name not in known or data["weight"].sel(label=name).isnull().all()
    ]:
        raise InputError(f"The probe has no class {unknown[0]!r}. It has {known!r:.200}.")
    fitted = data["site"].to_numpy().tolist()
    found = {}
    for site in model.sites.select(fitted if sites is None else sites):
        if site.name not in fitted:
            raise SiteError(f"The probe wasn't fitted at {site.name}, but at {listed(fitted)}.")
        if site.heads:
            raise SiteError(f"{site.name} has an axis of heads. Fit the probe at a site that has none.")
        own = data.sel(site=site.name, label=names).dropna("d")  # sites may differ in width
        centre = own["centre"].to_numpy().reshape(-1, own.sizes["d"])[0]
        found[site.name] = (torch.tensor(own["weight"].to_numpy()), torch.tensor(centre))
    kinds = {tuple(probe.meta["tokens"][site]) for site in found}
    if len(kinds) > 1:
        raise SiteError(
            "The probe read other tokens at some of these sites. Make an edit for each kind, with sites=."
        )
    source = {"probe": probe.meta["settings"]["label"] or "labels"}
    return Directions(names, found, kinds.pop(), probe.meta["model"], source)
