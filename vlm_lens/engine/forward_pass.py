"""One batch's pass through a plan: applies edits, gathers readings, updates states."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.context import Context
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan, States
from vlm_lens.engine.readings import CPU, Readings, no_tokens, readings_of
from vlm_lens.engine.source import Source
from vlm_lens.errors import InputError, SiteError


class Pass:
    """A runner calls `visit` at each site in forward order, then `finish`. It needn't know what probes do.

    The model gets the samples `copies` times over. Probes read the first copy, and the others only take gradients.
    """

    def __init__(
        self,
        plan: Plan,
        samples: list[Tokens],
        head: Head | None,
        scratch: list[dict[Any, Any]] | None = None,
    ) -> None:
        self.plan = plan
        self.samples = samples
        self.copies = samples[0].copies
        self.source = Source(plan, samples, head, scratch)
        self.pending = {site.name for site in plan.sites}
        self._readings = {name: readings_of(name, one, self.source) for name, one in plan.readers.items()}
        self._gathered: dict[str, list[Any]] | None = None  # by probe and item
        self._leaves: dict[str, Tensor] = {}
        self._final: Any = None
        self._edited: set[tuple[int, int]] = set()  # by edit and item
        self._idle: dict[tuple[int, int], str] = {}
        self._readers: dict[str, list[tuple[Readings, tuple[str, ...]]]] = {}
        self._edits: dict[str, list[tuple[int, tuple[str, ...]]]] = {}
        for readings in self._readings.values():
            for site, tokens in readings.reader.requests:
                self._readers.setdefault(site.name, []).append((readings, tokens))
        for number, edit in enumerate(plan.edits):
            for site, tokens in edit.requests:
                self._edits.setdefault(site.name, []).append((number, tokens))

    @property
    def held(self) -> list[Any]:
        """The readings and activations that `finish` hasn't taken."""
        return [part for one in self._readings.values() for part in (one.found, one.waiting) if part]

    def writes(self, site: Site) -> bool:
        """Whether `visit` returns a replacement here. If not, a pattern may come as a lazy `Attention`."""
        return any(one.name in self._edits or self._wants_grad(one) for one in self._handled_at(site))

    def visit(self, site: Site, x: Any, step: int = 0) -> Tensor | None:
        self.pending.discard(site.name)
        try:
            with torch.autocast((x if isinstance(x, Tensor) else x.query).device.type, enabled=False):
                x = self._visit(site, x, step)
        except Exception:
            self.source.finite.verify()  # a probe may have failed because it was given NaN
            raise
        return x if self.writes(site) else None

    def finish(self, states: States, generated: list[Int[Tensor, " token"]] | None = None) -> None:
        """Adds the batch to `states`. `generated` is each sample's new tokens, to its end-of-text token."""
        gathered = self.conclude(generated)
        self._gathered = None
        with self._without_autocast(), torch.no_grad():
            for name, samples in gathered.items():
                for item, readings in enumerate(samples):
                    self._update(states.setdefault(name, {}), name, item, readings)

    def conclude(self, generated: list[Int[Tensor, " token"]] | None = None) -> dict[str, list[Any]]:
        """The part of `finish` that touches no state: checks, backward passes and each sample's readings."""
        if self._gathered is not None:
            return self._gathered
        self.check()
        if generated is not None:
            self.source.end_replies(generated)
        with self._without_autocast():
            try:
                for readings in self._readings.values():
                    if readings.reducer.needs_grad:
                        self._differentiate(readings)
            finally:
                self._final = None
                self.source.finite.verify()
            with torch.no_grad():
                self._gathered = {name: readings.gather() for name, readings in self._readings.items()}
        return self._gathered

    def check(self, unreached: Collection[str] = ()) -> None:
        """Refuses NaN, a site that never fired or an edit that touched nothing, unless the pass stopped before it."""
        self.source.finite.verify()
        for site in self.plan.sites:
            if site.name in self.pending and site.name not in unreached:
                raise SiteError(
                    f"{site.name} never fired for {self.samples[0].id}. Sites that handle images need a prompt "
                    "with an image."
                )
        for number, edit in enumerate(self.plan.edits):
            if all(site.name in unreached for site, _ in edit.requests):
                continue
            for item in edit.items or range(len(self.samples)):
                sample = self.samples[item]
                if (number, item) in self._edited:
                    continue
                if reason := self._idle.get((number, item)):
                    raise InputError(f"The edit {edit.name!r} did nothing for {sample.id}: {reason}")
                raise no_tokens(f"The edit {edit.name!r}", sample, edit.requests[0])

    def _visit(self, site: Site, x: Any, step: int) -> Any:
        handled = self._handled_at(site, step)
        for one in handled:
            for number, tokens in self._edits.get(one.name, ()):
                x = self._edit(number, one, tokens, x, step)
        for one in filter(self._wants_grad, handled):
            self._leaves[one.name] = torch.zeros_like(x, requires_grad=True)
            x = x + self._leaves[one.name]
        with torch.no_grad():
            for one in handled:
                for readings, tokens in self._readers.get(one.name, ()):
                    if not step or readings.reader.needs_generation:
                        readings.read(one, tokens, self._first_copy(x), step)
        if site.name == self.plan.final.name:
            self._final = x if self.plan.needs_grad else None
            if self.plan.generate:  # before a token is chosen from it
                self.source.finite.watch(
                    x[:, -1], f"{site.name}, at step {step} of the reply", self.source.ids
                )
                self.source.finite.verify()
        return x

    def _first_copy(self, x: Any) -> Any:
        if self.copies == 1:
            return x
        count = x.shape[0] // self.copies
        return x[:count] if isinstance(x, Tensor) else x.first(count)

    def _handled_at(self, site: Site, step: int = 0) -> list[Site]:
        if site.name in self.source.rows.hosted:
            return []
        return [site, self.plan.guests[site.name]] if site.name in self.plan.guests and not step else [site]

    def _wants_grad(self, site: Site) -> bool:
        return self.plan.needs_grad and any(
            site in readings.reader.graded for readings, _ in self._readers.get(site.name, ())
        )

    def _without_autocast(self) -> torch.autocast:
        head = self.source.head
        return torch.autocast(head.device.type if head else "cpu", enabled=False)

    def _edit(self, number: int, site: Site, tokens: tuple[str, ...], x: Tensor, step: int) -> Tensor:
        edit = self.plan.edits[number]
        source = self.source
        given = x
        for item in edit.items or range(len(self.samples)):
            if not len(index := source.rows.choose_to_edit(site, item, tokens, step)):
                continue
            old = source.take(site, x, item, index, step)
            context = source.context(item, site, index, step, old.device)
            new = edited(edit.name, edit.apply, old, context)
            source.finite.watch(new[None], f"What the edit {edit.name!r} returned", [source.ids[item]])
            x = source.rows.put(site, x, item, index, step, new, in_place=x is not given)
            if context.idle:
                self._idle[number, item] = context.idle
            else:
                self._edited.add((number, item))
        return x

    def _update(self, groups: dict[Any, Any], name: str, item: int, readings: Any) -> None:
        group = self.source.groups[item]
        context = self.source.context(item, None, None, 0, CPU)
        state = self.plan.readers[name].reducer.update(groups.get(group), readings, context)
        if state is None:
            raise InputError(f"`update` of the probe {name!r} returned None. It must return the new state.")
        groups[group] = state

    def _differentiate(self, readings: Readings) -> None:
        """A backward pass takes one entry of the objective for each copy of the batch, whose samples never mix."""
        items = range(len(self.samples))
        finals = self._final.chunk(self.copies)
        objectives = [[self._objective(readings, final, item) for item in items] for final in finals]
        entries = [len(objective) for objective in objectives[0]]
        sites = readings.reader.graded
        leaves = [self._leaves[site.name] for site in sites]
        for first in range(0, max(entries), self.copies):
            taken = list(enumerate(range(first, min(first + self.copies, max(entries)))))
            terms = [one[entry] for copy, entry in taken for one in objectives[copy] if entry < len(one)]
            total = torch.stack(terms).sum()
            grads = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
            with torch.no_grad():
                for site, grad in zip(sites, grads, strict=True):
                    for copy, entry in taken:
                        readings.read_gradient(site, grad.chunk(self.copies)[copy], entry, entries)

    def _objective(self, readings: Readings, stream: Tensor, item: int) -> Float[Tensor, " entry"]:
        positions = torch.arange(len(self.samples[item]))
        final = self.source.take(self.plan.final, stream, item, positions, 0)
        objective = readings.reducer.objective(final, self.source.context(item, None, None, 0, final.device))
        if objective.numel() != 1 and not readings.reducer.each_step:
            raise InputError(
                f"The objective of {readings.name!r} must be one number, unless it sets each_step = True."
            )
        return objective.reshape(-1)


def edited(
    name: str, function: Any, x: Float[Tensor, "token ..."], ctx: Context
) -> Float[Tensor, "token ..."]:
    new = function(x, ctx)
    if not isinstance(new, Tensor) or new.shape != x.shape:
        got = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
        raise InputError(f"The edit {name!r} must return a tensor of shape {tuple(x.shape)}, not {got}.")
    return new.to(x)
