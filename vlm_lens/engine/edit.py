"""`vl.Edit` and `@vl.edit`, and edits as plain TransformerLens hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector, Sites, listed
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.plan import Kinds, PlannedEdit, make_plan, requests, require_sites, token_kinds
from vlm_lens.errors import InputError, SiteError


class Edit:
    """A change to activations: `apply(x, ctx)` returns what the model goes on with, for one sample's chosen tokens.

    Attributes:
        sites: A name, glob or list of the sites to change.
        tokens: The kinds of token to change, as for `vl.probe`.
        name: How results and errors call it.
        identity: That of the one model that it suits, if it holds that model's vectors. Other models refuse it.
        only_singly: Why it mustn't act at several of its sites in one pass, if that is so.
    """

    identity: dict[str, Any] | None = None
    only_singly: str | None = None

    def __init__(
        self, apply: Callable[..., Tensor], sites: Selector, tokens: Kinds = "all", *, name: str | None = None
    ) -> None:
        self.apply = apply
        self.sites = sites
        self.tokens = token_kinds(tokens)
        self.name: str = name or str(getattr(apply, "__name__", type(apply).__name__))

    def __call__(self, x: Tensor, ctx: Any = None) -> Tensor:
        return self.apply(x, ctx)

    def as_hooks(self, batch: Batch) -> list[tuple[str, PassHook]]:
        """For `run_with_hooks`, `generate` or `with model.hooks(...)`, on this batch."""
        return edit_hooks([self], batch)

    def __repr__(self) -> str:
        return f"Edit({self.name} at {listed(self.sites)}, tokens={self.tokens})"


def edit(sites: Selector, tokens: Kinds = "all") -> Callable[[Callable[..., Tensor]], Edit]:
    """Makes an edit of `function(x, ctx)`, which returns a replacement for x."""
    require_sites(sites, "edit")
    return lambda function: Edit(function, sites, tokens)


def as_edits(given: Any) -> list[Edit]:
    """None, one edit or several. Any object with `apply` and `sites` serves as one."""
    if given is None:
        return []
    return [_as_edit(one) for one in (given if isinstance(given, Iterable) else [given])]


def _as_edit(given: Any) -> Edit:
    if isinstance(given, Edit):
        return given
    if not hasattr(given, "apply"):
        raise InputError(f"{given!r} isn't an edit. Decorate a function with @vl.edit(sites=...).")
    name = getattr(given, "name", type(given).__name__)
    return Edit(given.apply, given.sites, getattr(given, "tokens", "all"), name=name)


def plan_edit(edit: Edit, sites: Sites, singly: bool = False) -> PlannedEdit:
    """The edit at a model's own sites. `singly` says that it will act at one of them at a time."""
    wanted = requests(sites, edit.sites, edit.tokens)
    for site, _ in wanted:
        if not site.writable:
            raise SiteError(f"{site.name} is read-only. `model.sites` shows the sites that take edits.")
    if len(wanted) > 1 and edit.only_singly and not singly:
        raise InputError(
            f"{edit.name} can act at only one site at a time: {edit.only_singly} Name one, or sweep by site."
        )
    # An edit of every token, or of the text, goes on through the reply.
    wanted = [
        (site, (*kinds, "generated") if {"all", "text"} & {*kinds} else kinds) for site, kinds in wanted
    ]
    return PlannedEdit(edit.name, edit.apply, wanted)


def plan_edits(edits: Iterable[Edit], sites: Sites) -> list[PlannedEdit]:
    return [plan_edit(edit, sites) for edit in edits]


def edit_hooks(edits: Iterable[Edit], batch: Batch) -> list[tuple[str, PassHook]]:
    engine = Pass(make_plan(batch.sites, {}, plan_edits(edits, batch.sites)), batch.samples, None)
    return [(site.name, PassHook(engine, site)) for site in engine.plan.sites]


class PassHook:
    """One site of a pass, as a plain TransformerLens hook."""

    def __init__(self, engine: Pass, site: Site) -> None:
        self.engine = engine
        self.site = site

    def __call__(self, x: Tensor, hook: Any) -> Tensor | None:
        running = [sample.key for sample in hook.ctx["batch"].samples]
        if running != [sample.key for sample in self.engine.samples]:
            raise InputError("These hooks were made for another batch. Call as_hooks(batch) for this one.")
        # A batch holds no weights, so they come from the model that runs it.
        self.engine.source.head = hook.ctx["head"]
        edited = self.engine.visit(self.site, x, hook.ctx["step"])
        self.engine.source.finite.verify()  # nothing tells a plain hook when the pass has ended
        return edited
