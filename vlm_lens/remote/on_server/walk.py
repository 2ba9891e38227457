"""Feeds `Taps` from inside an nnsight trace.

A sandbox hands over copies and writes each back when we move on. So nothing here counts on an edit in place,
and no pass uses a key cache: a module whose inputs we had read would fill a copy of it. A reply is followed
by running prompt and reply together, and showing each site one step's positions at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.rows import repeated
from vlm_lens.engine.taps import Taps
from vlm_lens.errors import SiteError
from vlm_lens.remote.on_server.recompute import AttentionSpec, Recomputed


class Stop:
    """A module boundary at which the pass is paused.

    part    what attention is rebuilt from here: "call", "q", "k", "v" or a rotary "table"
    spec    at z: the attention whose inner sites are due now
    closes  this is the output of a block whose residual may have been edited inside it
    keeps   a sweep will want this output again
    """

    def __init__(self, module: str, side: str) -> None:
        self.module = module
        self.side = side
        self.sites: list[Site] = []
        self.part: str | None = None
        self.spec: AttentionSpec | None = None
        self.closes = self.keeps = False


class Walk:
    """One batch along a route. `visit` sees each step once, however many forward passes repeat it."""

    def __init__(
        self,
        model: Any,
        route: list[Stop],
        samples: list[Tokens],
        visit: Callable[[Site, Any, int], Tensor | None],
        writes: Callable[[Site], bool],
    ) -> None:
        self.model = model
        self.route = route
        self.samples = samples
        self.visit = visit
        self.writes = writes
        self.length = max(len(sample) for sample in samples)
        self._sites = [site for stop in route for site in stop.sites]
        self._taps: list[Taps] = []  # one a step
        self._edits: dict[tuple[str, int], Tensor] = {}
        self._visited = 0  # steps
        self._changed = False
        self._seen: dict[str, Any] = {}
        self._carried: Any = None
        self.kept: dict[str, Any] = {}

    def forward(self, steps: int = 1) -> None:
        """Call inside a trace of the prompt and `steps - 1` tokens of the reply."""
        while len(self._taps) < steps:
            self._taps.append(Taps(self._sites, self.samples, self._visit_once))
            self._taps[-1].step = len(self._taps) - 1
        for stop in self.route:
            module = self.model.get(stop.module)
            try:
                value = module.output if stop.side == "output" else module.inputs
            except Exception as error:
                if type(error).__name__ != "OutOfOrderError":
                    raise
                raise SiteError(
                    f"{stop.sites[0].name if stop.sites else stop.module} never fired for "
                    f"{self.samples[0].id}. Sites that handle images need a prompt with an image."
                ) from None
            if stop.side == "output":
                self._at_output(stop, module, value)
            else:
                self._at_input(stop, module, *value)
        self._visited = steps

    def feed_step(self, site: Site, raw: Any, step: int) -> Any:
        """The replacement for one step's part of a tensor, or None."""
        self._changed = False
        new = self._taps[step].feed(site, raw)
        return new if self._changed else None

    def _visit_once(self, site: Site, x: Any, step: int) -> Tensor | None:
        if step >= self._visited and (edited := self.visit(site, x, step)) is not None:
            self._edits[site.name, step] = edited
        self._changed = (site.name, step) in self._edits
        return self._edits.get((site.name, step))

    def _at_output(self, stop: Stop, module: Any, output: Any) -> None:
        if stop.keeps:
            self.kept[stop.module] = repeated(output, 1)
        old = x = output[0] if isinstance(output, tuple) else output
        if stop.closes and self._carried is not None:
            x = (x + self._carried.to(x.device)).to(x.dtype)
            self._carried = None
        for site in stop.sites:
            x = self._feed(site, x)
        if stop.part:
            self._seen[stop.part] = output if stop.part in ("table", "injected") else x
        if x is not old:
            module.output = (x, *output[1:]) if isinstance(output, tuple) else x

    def _at_input(self, stop: Stop, module: Any, args: Any, kwargs: Any) -> None:
        new_args = list(args)
        new_kwargs = dict(kwargs)
        if stop.spec:
            new_args[0] = self._attend(stop.spec, args[0])
        for site in stop.sites:
            if site.argument in kwargs:
                new_kwargs[site.argument] = self._feed(site, new_kwargs[site.argument])
            elif args:
                new_args[0] = self._feed(site, new_args[0])
        if stop.part:
            self._seen[stop.part] = new_kwargs
        pairs = zip([*args, *kwargs.values()], [*new_args, *new_kwargs.values()], strict=True)
        if any(old is not new for old, new in pairs):
            module.inputs = (tuple(new_args), new_kwargs)

    def _spans(self, space: str, total: int) -> list[tuple[int, int]]:
        """Each step's positions."""
        if space != "sequence" or len(self._taps) == 1:
            return [(0, total)]
        return [(0, self.length), *((start, start + 1) for start in range(self.length, total))]

    def _feed(self, site: Site, raw: Any) -> Any:
        if raw is None:
            return None
        spans = self._spans(site.gather or site.space, raw.shape[1])
        old = [raw] if len(spans) == 1 else [raw[:, start:end] for start, end in spans]
        new = [self.feed_step(site, x.clone() if site.in_place else x, step) for step, x in enumerate(old)]
        if all(x is None for x in new):
            return raw
        edited = torch.cat([a if b is None else b for a, b in zip(old, new, strict=True)], 1)
        if site.in_place:  # the block adds its own copy of the residual, which we can only mend at its end
            change = edited.float() - raw.float()
            self._carried = change if self._carried is None else self._carried + change
        return edited

    def _attend(self, spec: AttentionSpec, z: Tensor) -> Tensor:
        attention = Recomputed(spec, self._seen, self.model)
        attention.verify(z)
        spans = self._spans(next(iter(spec.sites.values())).space, z.shape[1])
        changes = [attention.change(self, step, *span) for step, span in enumerate(spans)]
        if all(change is None for change in changes):
            return z
        parts = [z[:, start:end] for start, end in spans]
        return torch.cat([a if b is None else a + b.to(a) for a, b in zip(parts, changes, strict=True)], 1)
