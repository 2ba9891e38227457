"""Fills TransformerLens's `ActivationCache`, by each site's declared axes and not by guesses from its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.engine.forward_pass import finite
from vlm_lens.errors import InputError
from vlm_lens.model.calls import Call
from vlm_lens.model.residuals import VLMCache


class Cache:
    """What `run_with_cache` keeps, with its arguments. With a `metric`, a runner keeps that one's gradients too."""

    def __init__(
        self,
        call: Call,
        names_filter: Selector | None,
        metric: Callable[[Tensor], Tensor] | None,
        device: Any,
        remove_batch_dim: bool,
        pos_slice: Any,
        check_finite: bool,
    ) -> None:
        if remove_batch_dim and len(call.batch) != 1:
            raise InputError(f"remove_batch_dim needs a batch of one sample, not {len(call.batch)}.")
        self.names_filter = names_filter
        self.metric = metric
        self.device = device
        self.remove_batch_dim = remove_batch_dim
        self.pos_slice = Slice.unwrap(pos_slice)
        self.check_finite = check_finite
        self.image = self.pos_slice.apply(call.batch.mask("image"), dim=1)
        self.values: dict[str, Tensor] = {}
        self.sites = [site for site in _chosen(call, names_filter) if site.name not in call.unreached]

    def keep(self, site: Site, x: Tensor, suffix: str = "") -> None:
        x = x.detach()
        if self.check_finite:
            finite(x, site.name + suffix)
        if site.space == "sequence":
            x = self.pos_slice.apply(x, dim=2 if site.is_pattern else 1)
        if self.remove_batch_dim and site.axes[0] == "batch":
            x = x[0]
        # A copy, since a later hook may edit the same tensor in place.
        self.values[site.name + suffix] = x.to(self.device, copy=True)

    def finish(self, model: Any) -> ActivationCache:
        for site in self.sites if self.metric else ():
            if site.name in self.values:  # autograd skips a site from which no path leads to the metric
                self.values.setdefault(f"{site.name}_grad", torch.zeros_like(self.values[site.name]))
        return VLMCache(self.values, model, not self.remove_batch_dim, self.image)


def _chosen(call: Call, names_filter: Selector | None) -> list[Site]:
    if names_filter is not None:
        call.require_reached(names_filter)
        return call.batch.sites.select(names_filter)
    sites = [site for site in call.batch.sites.values() if site.part == "language" or not site.is_pattern]
    # As in TransformerLens, nothing of the block at which the pass stops.
    return [s for s in sites if not (call.stop and s.part == "language" and s.layer == call.stop.layer)]
