"""What one forward call asks for: where it stops, what it returns, and what it caches."""

from __future__ import annotations

import copy
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.engine.finite import finite
from vlm_lens.engine.reducers import answer_log_probability
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.residuals import VLMCache

RETURN_TYPES = ("logits", "loss", "both", None)
PASSED_ON = ("logits_to_keep", "use_cache", "position_ids")
STOP = "stop_at_layer"


class Call:
    """The checked keywords of `forward`.

    Attributes:
        inputs: Keywords for the Hugging Face model, which add to the batch's own or replace them.
        hooks: The call's own hooks and edits, each of which must have a chance to act.
        stop: A site of our own at which the pass ends, or None.
        unreached: The names of the sites after it.
    """

    def __init__(
        self,
        adapter: Adapter,
        batch: Batch,
        /,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        stop_at_layer: int | None = None,
        **inputs: Any,
    ) -> None:
        require_batch(batch)
        if unknown := inputs.keys() - {*PASSED_ON, *batch.inputs}:
            raise InputError(
                f"This call has no keyword {min(unknown)!r}. It takes fwd_hooks, edits, return_type, loss_per_token, "
                f"stop_at_layer, {', '.join(PASSED_ON)} and the names in batch.inputs."
            )
        if return_type not in RETURN_TYPES:
            raise InputError(f"return_type is 'logits', 'loss', 'both' or None, not {return_type!r}.")
        self.wants_loss = return_type in ("loss", "both")
        if loss_per_token and not self.wants_loss:
            raise InputError("loss_per_token goes with return_type='loss' or 'both'.")
        if self.wants_loss and (stop_at_layer is not None or "logits_to_keep" in inputs):
            raise InputError(
                "A loss needs every position's logits. Leave out stop_at_layer and logits_to_keep."
            )
        self.batch = batch
        self.hooks: list[tuple[Selector, Any]] = []
        self.return_type = return_type
        self.loss_per_token = loss_per_token
        self.inputs = inputs
        if self.wants_loss:
            self._scored = _scored_tokens(adapter, batch)
        self.stop: Site | None = None
        self.unreached: set[str] = set()
        if stop_at_layer is not None:
            self.stop, self.unreached = _stop(adapter, stop_at_layer)

    def reaches(self, selector: Selector) -> bool:
        """Whether any of these sites comes before the stop."""
        return not self.unreached or any(
            site.name not in self.unreached for site in self.batch.sites.select(selector)
        )

    def require_reached(self, selector: Selector) -> None:
        if not self.reaches(selector):
            first = self.batch.sites.select(selector)[0].name
            raise SiteError(f"{first} comes after stop_at_layer, so it can't fire.")

    def returned(self, output: Tensor) -> Any:
        """What the call gives, from the logits or from the stream at `stop`."""
        if self.stop is not None:
            return output
        if not self.wants_loss:
            return output if self.return_type else None
        loss = self._losses(output) if self.loss_per_token else self.mean_loss(output)
        return loss if self.return_type == "loss" else (output, loss)

    def score(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, ""]:
        """What is differentiated by default: the loss if that is asked for, or else the answers' log-probability."""
        if self.wants_loss:
            return self.mean_loss(logits)
        pairs = zip(logits, self.batch.samples, strict=True)
        return torch.stack([answer_log_probability(row[one.predicting], one) for row, one in pairs]).sum()

    def mean_loss(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, ""]:
        return self._losses(logits).sum() / int(self._scored.sum())

    def _losses(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, "batch next"]:
        """Of each token from the second on, and zero for those that don't count."""
        scored = self._scored.to(logits.device)
        ids = self.inputs.get("input_ids", self.batch.inputs["input_ids"]).to(logits.device)
        losses = cross_entropy(logits[:, :-1][scored].float(), ids[:, 1:][scored], reduction="none")
        return losses.new_zeros(scored.shape).masked_scatter(scored, losses)


def require_batch(batch: Any) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"Expected a Batch, not {type(batch).__name__}. Make one with model.prepare(...).")


def _scored_tokens(adapter: Adapter, batch: Batch) -> Bool[Tensor, "batch next"]:
    """Which tokens, from the second on, a loss counts: the forced answers', or without any, the text's."""
    forced = torch.tensor([sample.forced for sample in batch.samples])
    length = batch.shape[1]
    if forced.all():
        return torch.arange(1, length) >= length - forced[:, None]
    scored = batch.mask("text")[:, 1:] & (batch.roles[:, :-1] >= 0)
    # A prompt that attends both ways has seen the tokens that it would predict.
    if forced.any() or adapter.prompt_both_ways or not scored.any():
        raise InputError("For a loss, give every sample an answer: model.prepare(photo, prompt, answer=...).")
    return scored


def _stop(adapter: Adapter, layer: Any) -> tuple[Site, set[str]]:
    """Where the stream enters that block, after any hook there, or else the final norm."""
    count = adapter.n_layers
    if not isinstance(layer, Integral) or not -count <= int(layer) <= count:
        raise InputError(f"stop_at_layer is a whole number from {-count} to {count}, not {layer!r}.")
    if layer == count:
        return Site(STOP, adapter.final_norm, "input", "sequence", adapter.d_model), set()
    names = [site.name for site in adapter.sites.every]
    entry = adapter.sites.select(f"blocks.{int(layer) % count}.hook_*resid_pre")[0]
    stop = copy.copy(entry)
    stop.name = STOP
    return stop, set(names[names.index(entry.name) + 1 :])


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
