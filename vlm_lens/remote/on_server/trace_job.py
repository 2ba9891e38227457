"""`model.trace`: a block of the user's own code inside an nnsight trace, with sites by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Tokens
from vlm_lens.errors import SiteError
from vlm_lens.remote.on_server.recompute import AttentionSpec
from vlm_lens.remote.on_server.served import Served
from vlm_lens.remote.on_server.walk import Stop, Walk


class Step:
    """A stop for one site, or for none where attention is only rebuilt from it.

    Attributes:
        editable: Whether a server can edit the site.
        needed_until: The number of the last step that is worked out from this one.
    """

    def __init__(self, stop: Stop, site: Site | None, editable: bool) -> None:
        self.stop = stop
        self.site = site
        self.editable = editable
        self.needed_until = -1


class StepWalk(Walk):
    """Takes one step at a time, and may take it again to make an edit."""

    def __init__(self, model: Any, steps: list[Step], samples: list[Tokens]) -> None:
        Walk.__init__(self, model, [step.stop for step in steps], samples, self._visit, lambda site: True)
        self._site: Site | None = None
        self._new: Tensor | None = None
        self._shown: Tensor | None = None
        self._attended: dict[str, Tensor] = {}  # the current attention's own z, by its module

    @property
    def carries_edit(self) -> bool:
        """Whether an edit of a block's residual is waiting for the block's end."""
        return self._carried is not None

    def take(self, step: Step, new: Tensor | None = None) -> Tensor | None:
        """The value at the step's site, which `new` replaces."""
        self._site = step.site
        self._new = new
        self._shown = None
        self._visited = 0
        self.route = [step.stop]
        self.forward()
        return self._shown

    def _visit(self, site: Site, x: Tensor, step: int) -> Tensor | None:
        if site is not self._site:
            return None  # an earlier edit inside this attention is remembered, and made again
        self._shown = x
        return self._new

    def _attend(self, spec: AttentionSpec, z: Tensor) -> Tensor:
        """Each time from the model's own z, and only for the sites that were edited or are wanted."""
        module = next(iter(spec.sites.values())).module
        self._attended = {module: self._attended.get(module, z)}
        wanted = [s for s in spec.sites.values() if s is self._site or (s.name, 0) in self._edits]
        seen = dict(self._seen)
        z = Walk._attend(self, spec.with_sites(wanted), self._attended[module])
        self._seen = seen
        return z


class Trace:
    """What `with model.trace(batch) as trace:` gives. `trace[name]` reads or sets a site, in forward order."""

    def __init__(self, model: Any, steps: list[Step], samples: list[Tokens]) -> None:
        self._model = model
        self._steps = steps
        self._numbers = {step.site.name: number for number, step in enumerate(steps) if step.site}
        self._walk = StepWalk(model, steps, samples)
        self._at = -1
        self._held: tuple[Tensor, int] | None = None  # what the user was handed there, and its version

    def __getitem__(self, name: str) -> Tensor:
        number = self._go_to(name)
        if self._held is None:
            shown = self._walk.take(self._steps[number])
            if shown is None:
                raise SiteError(f"{name} never fired. Sites that handle images need a prompt with an image.")
            with torch.inference_mode(False):  # or it would keep no version
                x = shown.clone()
            self._held = (x, x._version)
        return self._held[0]

    def __setitem__(self, name: str, value: Tensor) -> None:
        shape = self[name].shape
        if not isinstance(value, Tensor) or value.shape != shape:
            got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise SiteError(f"{name} takes a tensor of shape {tuple(shape)}, not {got}.")
        self._held = (value.to(self[name]).clone(), -1)

    @property
    def model(self) -> Any:
        """The Hugging Face model as nnsight wraps it."""
        self.settle()
        return self._model

    @property
    def logits(self) -> Float[Tensor, "batch pos vocab"]:
        logits: Tensor = self.model.output.logits
        self._at = len(self._steps)
        return logits

    def settle(self) -> None:
        """Hands every edit to the model."""
        self._write_back()
        while self._walk.carries_edit:
            self._at += 1
            if self._steps[self._at].stop.closes:
                self._walk.take(self._steps[self._at])

    def _go_to(self, name: str) -> int:
        if not isinstance(name, str) or name not in self._numbers:
            raise SiteError(f"A trace has no site {name!r}. Give one whole name, from `model.sites`.")
        number = self._numbers[name]
        if number < self._at:
            raise SiteError(f"The model has run past {name}. Use sites in the order of `model.sites`.")
        if number > self._at:
            self._write_back()
            for step in self._steps[self._at + 1 : number]:
                if step.needed_until >= number or (step.stop.closes and self._walk.carries_edit):
                    self._walk.take(step)
            self._at = number
        return number

    def _write_back(self) -> None:
        """Also an unchanged tensor that takes gradients, which must lie on the way to the logits to get one."""
        if self._held is None:
            return
        x, version = self._held
        self._held = None
        step = self._steps[self._at]
        if x._version != version and not step.editable:
            raise SiteError(
                f"{step.site and step.site.name} can't be edited in a trace. `model.sites` shows what can."
            )
        if x._version != version or (x.requires_grad and step.editable):
            self._walk.take(step, x.clone())


class TraceJob:
    """`block(trace, **given)` returns its variables, and `saved()` the ids of those that nnsight was told to keep."""

    def __init__(
        self,
        steps: list[Step],
        block: Callable[..., dict[str, Any]],
        given: dict[str, Any],
        saved: Callable[[], set[int]],
    ) -> None:
        self.steps = steps
        self.block = block
        self.given = given
        self.saved = saved
        self.takes_gradients = torch.is_grad_enabled()

    def run(self, served: Served, work: dict[str, Any]) -> dict[str, Any]:
        batch = work["batch"]
        inputs = {"logits_to_keep": 0, **batch.unpack()}
        with torch.set_grad_enabled(self.takes_gradients and not served.sandboxed):
            return dict(served.forward(inputs, lambda tracer: self.follow(served.model, batch.samples)))

    def follow(self, model: Any, samples: list[Tokens]) -> dict[str, Any]:
        """Call inside a trace of the samples. It gives the variables that the block saved, by name."""
        trace = Trace(model, self.steps, samples)
        variables = self.block(trace, **self.given)
        trace.settle()
        return {name: value for name, value in variables.items() if id(value) in self.saved()}
