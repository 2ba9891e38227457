"""`@vl.probe` and `@vl.edit`, and the base for probes that present their own results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector, listed
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.plan import Plan, States
from vlm_lens.engine.reducers import HAD_NAN, FunctionReducer, photo_key
from vlm_lens.engine.resolve import make_plan, token_kinds
from vlm_lens.errors import InputError
from vlm_lens.results.averages import with_photos
from vlm_lens.results.build import field_names, measured
from vlm_lens.results.result import Result

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM
    from vlm_lens.model.run import Run

Kinds = str | Sequence[str]


class Probe:
    """The half of a probe that stays on the client: it makes the reducer, and a `Result` of its state."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def reducer(self, model: HookedVLM) -> Any:
        raise NotImplementedError

    def present(self, state: Any, run: Run) -> Result:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Recorded with the result."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"


class FunctionProbe(Probe):
    def __init__(self, reducer: FunctionReducer, dims: Sequence[str]) -> None:
        self._reducer, self._dims = reducer, tuple(dims)
        self.__doc__ = reducer.function.__doc__

    @property
    def name(self) -> str:
        return getattr(self._reducer.function, "__name__", "probe")

    def __call__(self, x: Tensor, ctx: Any = None) -> Any:
        return self._reducer.function(x, ctx)

    def settings(self) -> dict[str, Any]:
        return {**vars(self._reducer), "function": self.name}

    def reducer(self, model: HookedVLM) -> FunctionReducer:
        return self._reducer

    def present(self, state: Any, run: Run) -> Result:
        return self._result(state, run.sites)

    def as_hooks(self, batch: Batch) -> ProbeHooks:
        """For `run_with_hooks` on this batch. Afterwards the list's `.result()` gives what was measured."""
        plan = make_plan(batch.sites, {self.name: self._reducer})
        if plan.needs_grad or plan.generate:
            raise InputError(f"{self.name!r} needs gradients or a reply. Run it with model.probe(...).")
        return ProbeHooks(plan, batch, self._result)

    def _result(self, state: Any, sites: list[str]) -> Result:
        fields = [name for name in field_names(state) if name != HAD_NAN]
        dataset = measured(state, dict.fromkeys(fields, ("site", *self._dims)), {"site": sites})
        notes = []
        if not isinstance(state, list) and state[HAD_NAN][1] > 0:
            notes.append("Some values were NaN and are left out of the means: see `.count`.")
        return Result("values", dataset, fields[0], notes=notes)


class Edit:
    """`apply(x, ctx)` returns what the model goes on with, for one sample's chosen tokens."""

    identity: dict[str, Any] | None = None  # of the one model that it suits, if it holds that model's vectors
    only_singly: str | None = None  # why it mustn't act at several of its sites in one pass

    def __init__(
        self, apply: Callable[..., Tensor], sites: Selector, tokens: Kinds = "all", *, name: str | None = None
    ) -> None:
        self.apply, self.sites, self.tokens = apply, sites, token_kinds(tokens)
        self.name: str = name or str(getattr(apply, "__name__", type(apply).__name__))

    def __call__(self, x: Tensor, ctx: Any = None) -> Tensor:
        return self.apply(x, ctx)

    def as_hooks(self, batch: Batch) -> list[tuple[str, PassHook]]:
        """For `run_with_hooks`, `generate` or `with model.hooks(...)`, on this batch."""
        return edit_hooks([self], batch)

    def __repr__(self) -> str:
        return f"Edit({self.name} at {listed(self.sites)}, tokens={self.tokens})"


def as_edits(edits: Any) -> list[Any]:
    """None, one edit, or several."""
    if edits is None:
        return []
    return list(edits) if isinstance(edits, Iterable) else [edits]


def edit_hooks(edits: Iterable[Any], batch: Batch) -> list[tuple[str, PassHook]]:
    engine = Pass(make_plan(batch.sites, {}, edits), batch.samples, None)
    return [(site.name, PassHook(engine, site)) for site in engine.plan.sites]


class PassHook:
    """One site of a pass, as a plain TransformerLens hook."""

    def __init__(self, engine: Pass, site: Site) -> None:
        self.engine = engine
        self.site = site

    def __call__(self, x: Tensor, hook: Any) -> Tensor | None:
        if [sample.key for sample in hook.ctx["batch"].samples] != [
            sample.key for sample in self.engine.samples
        ]:
            raise InputError("These hooks were made for another batch. Call as_hooks(batch) for this one.")
        self.engine.head = hook.ctx[
            "head"
        ]  # a batch holds no weights, so they come from the model that runs it
        return self.engine.visit(self.site, x, hook.ctx["step"])


class ProbeHooks(list[tuple[str, PassHook]]):
    def __init__(self, plan: Plan, batch: Batch, present: Callable[[Any, list[str]], Result]) -> None:
        self._engine, self._present = Pass(plan, batch.samples, None), present
        self._states: States = {}
        super().__init__((site.name, PassHook(self._engine, site)) for site in plan.sites)

    def result(self) -> Result:
        """What the latest run measured."""
        if self._engine.unfinished or not self._states:
            self._states = {}
            self._engine.finish(self._states)
        ((name, reader),) = self._engine.plan.readers.items()
        result = self._present(self._states[name][None], [site.name for site, _ in reader.requests])
        photos = {sample.id: photo_key(sample.photo_hashes) for sample in self._engine.samples}
        result.dataset = with_photos(result.dataset, photos)
        return result


def probe(
    sites: Selector,
    tokens: Kinds = "all",
    *,
    reduce: str = "mean",
    dims: Sequence[str] = (),
    needs_grad: bool = False,
) -> Callable[[Callable[..., Any]], FunctionProbe]:
    """Makes a probe of `function(x, ctx)`, which gets one sample's float32 activation at each site.

    The function returns a number, a tensor or a dict of them; NaN means "not measured". `reduce="mean"` gives
    means over samples with standard errors, and "none" keeps each sample. `dims` names a tensor's axes.
    `needs_grad` fills `ctx.grad`.
    """
    _require_sites(sites, "probe")
    kinds, axes = token_kinds(tokens), [dims] if isinstance(dims, str) else dims
    check_reduce(reduce)
    return lambda function: FunctionProbe(FunctionReducer(function, sites, kinds, reduce, needs_grad), axes)


def edit(sites: Selector, tokens: Kinds = "all") -> Callable[[Callable[..., Tensor]], Edit]:
    """Makes an edit of `function(x, ctx)`, which returns a replacement for x."""
    _require_sites(sites, "edit")
    return lambda function: Edit(function, sites, tokens)


def check_reduce(reduce: str) -> str:
    if reduce not in ("mean", "none"):
        raise InputError(f"reduce is 'mean' or 'none', not {reduce!r}.")
    return reduce


def _require_sites(sites: Any, decorator: str) -> None:
    if getattr(getattr(sites, "__code__", None), "co_argcount", 1) != 1:
        raise InputError(f"@vl.{decorator} needs its sites: @vl.{decorator}(sites='blocks.*.hook_visual').")
