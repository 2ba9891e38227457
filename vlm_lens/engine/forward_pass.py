"""One batch's pass through a plan: applies edits, gathers readings, updates states."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import GENERATED, Tokens
from vlm_lens.engine.context import Context
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan, Reader, Request, States
from vlm_lens.engine.rows import Rows
from vlm_lens.errors import InputError, NonFiniteError, SiteError


class Pass:
    """A runner calls `visit` at each site in forward order, then `finish`. It needn't know what probes do."""

    def __init__(
        self,
        plan: Plan,
        samples: list[Tokens],
        head: Head | None,
        scratch: list[dict[Any, Any]] | None = None,
    ) -> None:
        self.plan = plan
        self.samples = samples
        self.head = head
        self.rows = Rows(samples, frozenset(site.name for site in plan.guests.values()))
        self.pending = {site.name for site in plan.sites}
        self._scratch: list[dict[Any, Any]] = scratch or [{} for _ in samples]
        self._readings: dict[tuple[str, int, str], Any] = {}  # by probe, item and site
        self._leaves: dict[str, Tensor] = {}
        self._final: Any = None
        self._edited: set[tuple[int, int]] = set()  # by edit and item
        self._idle: dict[tuple[int, int], str] = {}
        self._readers: dict[str, list[tuple[str, Reader, tuple[str, ...]]]] = {}
        self._edits: dict[str, list[tuple[int, tuple[str, ...]]]] = {}
        for name, reader in plan.readers.items():
            for site, tokens in reader.requests:
                self._readers.setdefault(site.name, []).append((name, reader, tokens))
        for number, edit in enumerate(plan.edits):
            for site, tokens in edit.requests:
                self._edits.setdefault(site.name, []).append((number, tokens))

    @property
    def unfinished(self) -> bool:
        """Whether there are readings that `finish` hasn't taken."""
        return bool(self._readings)

    def writes(self, site: Site) -> bool:
        """Whether `visit` returns a replacement here. If not, a pattern may come as a lazy `Attention`."""
        return any(one.name in self._edits or self._wants_grad(one) for one in self._handled_at(site))

    def visit(self, site: Site, x: Any, step: int = 0) -> Tensor | None:
        self.pending.discard(site.name)
        handled = self._handled_at(site, step)
        with torch.autocast((x if isinstance(x, Tensor) else x.query).device.type, enabled=False):
            for one in handled:
                for number, tokens in self._edits.get(one.name, ()):
                    x = self._edit(number, one, tokens, x, step)
            for one in filter(self._wants_grad, handled):
                self._leaves[one.name] = torch.zeros_like(x, requires_grad=True)
                x = x + self._leaves[one.name]
            if site.name == self.plan.final.name:
                self._final = x if self.plan.needs_grad else None
                if self.plan.generate:
                    finite(x[:, -1], f"{site.name}, at step {step} of the reply,")
            with torch.no_grad():
                for one in handled:
                    for name, reader, tokens in self._readers.get(one.name, ()):
                        if not step or reader.needs_generation:
                            self._read(name, reader, one, tokens, x, step)
        return x if self.writes(site) else None

    def finish(self, states: States, generated: list[Int[Tensor, " token"]] | None = None) -> None:
        """Adds the batch to `states`. `generated` is each sample's new tokens, to its end-of-text token."""
        self.conclude()
        whole = self.samples
        if generated is not None:
            whole = [one.followed_by(ids.cpu(), GENERATED) for one, ids in zip(whole, generated, strict=True)]
            self._scratch = [{"ended": True} for _ in whole]
        with torch.autocast(self.head.device.type if self.head else "cpu", enabled=False):
            for name, reader in self.plan.readers.items():
                for item, sample in enumerate(whole):
                    with torch.no_grad():
                        self._update(states.setdefault(name, {}), name, reader, item, sample)

    def conclude(self) -> None:
        """The part of `finish` that touches no state: checks, and backward passes."""
        self.check()
        if self._final is not None:
            with torch.autocast(self.head.device.type if self.head else "cpu", enabled=False):
                for name, reader in self.plan.readers.items():
                    if reader.reducer.needs_grad:
                        self._differentiate(name, reader)
            self._final = None

    def check(self, unreached: Collection[str] = ()) -> None:
        """Refuses a pass in which a site never fired or an edit touched nothing, unless it stopped before them."""
        for site in self.plan.sites:
            if site.name in self.pending and site.name not in unreached:
                raise SiteError(
                    f"{site.name} never fired for {self.samples[0].id}. Sites that handle images need a prompt "
                    "with an image."
                )
        for number, edit in enumerate(self.plan.edits):
            if all(site.name in unreached for site, _ in edit.requests):
                continue
            for item, sample in enumerate(self.samples):
                if (number, item) in self._edited:
                    continue
                if reason := self._idle.get((number, item)):
                    raise InputError(f"The edit {edit.name!r} did nothing for {sample.id}: {reason}")
                raise _no_tokens(f"The edit {edit.name!r}", sample, edit.requests[0])

    def _handled_at(self, site: Site, step: int = 0) -> list[Site]:
        if site.name in self.rows.hosted:
            return []
        return [site, self.plan.guests[site.name]] if site.name in self.plan.guests and not step else [site]

    def _wants_grad(self, site: Site) -> bool:
        return self.plan.needs_grad and any(
            reader.reducer.needs_grad for _, reader, _ in self._readers.get(site.name, ())
        )

    def _context(self, item: int, site: Site | None, index: Tensor | None, step: int, x: Tensor) -> Context:
        scratch = self._scratch[item]
        sample = self.samples[item]
        if step:
            if scratch.get("step") != step:
                scratch.update(step=step, so_far=sample.followed_by(torch.full((step,), -1), GENERATED))
            sample = scratch["so_far"]
        context = Context(sample, self.head, scratch, site, index, step)
        context.device = x.device
        return context

    def _take(self, site: Site, x: Any, item: int, index: Tensor, step: int) -> Float[Tensor, "token ..."]:
        return finite(self.rows.take(site, x, item, index, step), f"{site.name} for {self.samples[item].id}")

    def _edit(self, number: int, site: Site, tokens: tuple[str, ...], x: Tensor, step: int) -> Tensor:
        edit = self.plan.edits[number]
        for item in range(len(self.samples)):
            if not len(index := self.rows.choose_to_edit(site, item, tokens, step)):
                continue
            old = self._take(site, x, item, index, step)
            context = self._context(item, site, index, step, old)
            x = self.rows.put(site, x, item, index, step, edited(edit.name, edit.apply, old, context))
            if context.idle:
                self._idle[number, item] = context.idle
            else:
                self._edited.add((number, item))
        return x

    def _read(
        self, name: str, reader: Reader, site: Site, tokens: tuple[str, ...], x: Any, step: int
    ) -> None:
        choose = self.rows.choose_to_edit if reader.reducer.sees_padding else self.rows.choose
        for item in range(len(self.samples)):
            if not len(index := choose(site, item, tokens, step)):
                continue
            value = self._take(site, x, item, index, step)
            key = (name, item, site.name)
            if reader.reducer.needs_grad:
                self._readings[key] = (index, value)
            elif reader.needs_generation and not reader.reducer.each_step:
                self._readings.setdefault(key, []).append((step, (index, value)))
            else:
                reading = reader.reducer.read(value, self._context(item, site, index, step, value))
                # Starting afresh at step 0 lets plain hooks be run again.
                self._readings[key] = [*(self._readings.get(key, ()) if step else ()), (step, reading)]

    def _update(self, groups: dict[Any, Any], name: str, reader: Reader, item: int, sample: Tokens) -> None:
        readings = {}
        scratch = self._scratch[item]
        steps = max(len(sample) - len(self.samples[item]), 1)  # later steps only padded a finished reply
        for site, tokens in reader.requests:
            found = self._readings.pop((name, item, site.name), [])
            if not reader.reducer.needs_grad:
                found = [reading for step, reading in found if step < steps]
            if not found:
                raise _no_tokens(f"The probe {name!r}", sample, (site, tokens))
            if reader.needs_generation and not reader.reducer.each_step:
                found = [self._read_whole(reader, site, sample, scratch, found)]
            readings[site.name] = found if reader.reducer.each_step else found[0]
        group = None if self.plan.groupby is None else str(sample.metadata[self.plan.groupby])
        state = reader.reducer.update(groups.get(group), readings, Context(sample, self.head, scratch))
        if state is None:
            raise InputError(f"`update` of the probe {name!r} returned None. It must return the new state.")
        groups[group] = state

    def _read_whole(self, reader: Reader, site: Site, sample: Tokens, scratch: Any, pieces: list[Any]) -> Any:
        """Reads the tokens of all generation steps as one activation."""
        context = Context(sample, self.head, scratch, site, torch.cat([index for index, _ in pieces]))
        width = len(context.key_patches) if site.keys == "sequence" else pieces[0][1].shape[-1]
        x = torch.cat([torch.nn.functional.pad(value, (0, width - value.shape[-1])) for _, value in pieces])
        context.device = x.device
        return reader.reducer.read(x, context)

    def _differentiate(self, name: str, reader: Reader) -> None:
        """One backward pass for each entry of the objective, shared by the batch, whose samples never mix."""
        objectives = [self._objective(name, reader, item) for item in range(len(self.samples))]
        keys = [(name, item, site.name) for item in range(len(objectives)) for site, _ in reader.requests]
        held = {key: self._readings.pop(key) for key in keys if key in self._readings}
        leaves = [self._leaves[site.name] for site, _ in reader.requests]
        for entry in range(max(len(objective) for objective in objectives)):
            items = [item for item, objective in enumerate(objectives) if entry < len(objective)]
            total = torch.stack([objectives[item][entry] for item in items]).sum()
            grads = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
            for (site, _), grad in zip(reader.requests, grads, strict=True):
                for item in (item for item in items if (name, item, site.name) in held):
                    index, value = held[name, item, site.name]
                    context = self._context(item, site, index, 0, value)
                    context.step = entry
                    context.grad = self._take(site, grad, item, index, 0)
                    with torch.no_grad():
                        reading = reader.reducer.read(value.clone(), context)
                    self._readings.setdefault((name, item, site.name), []).append(reading)

    def _objective(self, name: str, reader: Reader, item: int) -> Float[Tensor, " entry"]:
        final = self._take(self.plan.final, self._final, item, torch.arange(len(self.samples[item])), 0)
        context = self._context(item, None, None, 0, final)
        objective = reader.reducer.objective(final, context)
        if objective.numel() != 1 and not reader.reducer.each_step:
            raise InputError(
                f"The objective of {name!r} must be one number, unless it sets each_step = True."
            )
        return objective.reshape(-1)


def edited(
    name: str, function: Any, x: Float[Tensor, "token ..."], ctx: Context
) -> Float[Tensor, "token ..."]:
    new = function(x, ctx)
    if not isinstance(new, Tensor) or new.shape != x.shape:
        got = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else type(new).__name__
        raise InputError(f"The edit {name!r} must return a tensor of shape {tuple(x.shape)}, not {got}.")
    return finite(new.to(x), f"What the edit {name!r} returned")


def finite(x: Tensor, what: str) -> Tensor:
    # A sum is the cheapest witness. It may overflow by itself, so look properly before refusing.
    if not math.isfinite(x.sum().item()) and not x.isfinite().all():
        raise NonFiniteError(
            f"{what} holds NaN or infinity. If the model is in float16, load it as bfloat16 or float32; "
            "otherwise check your edits and its weights."
        )
    return x


def _no_tokens(who: str, sample: Tokens, request: Request) -> SiteError:
    site, tokens = request
    hint = "Choose other tokens."
    if not sample.sizes and (site.space != "sequence" or "image" in tokens):
        hint = "Its prompt has no image."
    elif site.space != "sequence":
        hint = "This site holds only visual tokens."
    elif "image" in tokens:
        hint = "This model keeps them out of its sequence: read blocks.*.hook_visual."
    elif "generated" in tokens:
        hint = "The reply ended at once: pass generate={'min_new_tokens': 2}."
    elif "answer" in tokens:
        hint = "Give the sample an answer, and read it in a probe that doesn't follow the model's own reply."
    return SiteError(f"{who} found no {' or '.join(tokens)} tokens at {site.name} in {sample.id}. {hint}")
