"""Fills TransformerLens's `ActivationCache`, by each site's declared axes and not by guesses from its name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.engine.forward_pass import finite
from vlm_lens.errors import InputError
from vlm_lens.model.calls import Call
from vlm_lens.model.residuals import VLMCache

if TYPE_CHECKING:
    from vlm_lens.model.hook_calls import Hookable


class Cache:
    def __init__(
        self,
        model: Hookable,
        batch: Batch,
        names_filter: Selector | None,
        call: Call,
        device: Any,
        remove_batch_dim: bool,
        pos_slice: Any,
        check_finite: bool,
    ) -> None:
        if remove_batch_dim and len(batch) != 1:
            raise InputError(f"remove_batch_dim needs a batch of one sample, not {len(batch)}.")
        self.model, self.device, self.remove_batch_dim = model, device, remove_batch_dim
        self.pos_slice, self.check_finite = Slice.unwrap(pos_slice), check_finite
        self.image = self.pos_slice.apply(batch.mask("image"), dim=1)
        self.values: dict[str, Tensor] = {}
        self.named = [] if names_filter is None else [names_filter]
        if names_filter is None:
            sites = [site for site in model.sites.values() if site.part == "language" or not site.is_pattern]
            # As in TransformerLens, nothing of the block at which the pass stops.
            sites = [
                s for s in sites if not (call.stop and s.part == "language" and s.layer == call.stop.layer)
            ]
        else:
            sites = model.sites.select(names_filter)
        self.sites = [site for site in sites if site.name not in call.unreached]

    def hooks(self, suffix: str) -> list[tuple[str, Any]]:
        return [(site.name, partial(self.keep, site, suffix)) for site in self.sites]

    def keep(self, site: Site, suffix: str, x: Tensor, hook: Any = None) -> None:
        x = x.detach()
        if self.check_finite:
            finite(x, site.name + suffix)
        if site.space == "sequence":
            x = self.pos_slice.apply(x, dim=2 if site.is_pattern else 1)
        if self.remove_batch_dim and site.axes[0] == "batch":
            x = x[0]
        # A copy, since a later hook may edit the same tensor in place.
        self.values[site.name + suffix] = x.to(self.device or x.device, copy=True)

    def finish(self, incl_bwd: bool) -> ActivationCache:
        for site in self.sites if incl_bwd else ():
            if site.name in self.values:  # autograd skips a site from which no path leads to the metric
                self.values.setdefault(f"{site.name}_grad", torch.zeros_like(self.values[site.name]))
        return VLMCache(self.values, self.model, not self.remove_batch_dim, self.image)


def default_metric(call: Call) -> Callable[[Tensor], Tensor]:
    """The loss if the call asks for it, as in TransformerLens, and otherwise `reply_score`."""
    return call.mean_loss if call.wants_loss else partial(reply_score, batch=call.batch)


def reply_score(logits: Float[Tensor, "batch pos vocab"], batch: Batch) -> Float[Tensor, ""]:
    """Summed over samples: the log-probability of the forced answer, or else of the likeliest next token."""
    closing = [sample.forced for sample in batch.samples]
    scores = []
    for row, ids, length in zip(logits, batch.inputs["input_ids"].to(logits.device), closing, strict=True):
        log_probabilities = row[-length - 1 :].float().log_softmax(-1)
        picked = log_probabilities[:-1].gather(-1, ids[len(ids) - length :, None]).sum()
        scores.append(picked if length else log_probabilities.max())
    return torch.stack(scores).sum()
