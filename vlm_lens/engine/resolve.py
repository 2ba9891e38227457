"""Resolves probes and edits against a model's sites, refusing what can't work before anything runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Sites
from vlm_lens.adapters.tokens import ROLES
from vlm_lens.engine.contracts import Reducer
from vlm_lens.engine.plan import Plan, PlannedEdit, Reader, Request, host_of
from vlm_lens.errors import InputError

Kinds = str | Sequence[str]
TOKEN_KINDS = ("all", "text", "last", *ROLES)


def make_plan(
    sites: Sites,
    reducers: Mapping[str, Reducer],
    edits: Sequence[PlannedEdit] = (),
    generate: dict[str, Any] | None = None,
    always_generate: bool = False,
    groupby: str | None = None,
    early_stop: bool = True,
) -> Plan:
    """`generate` has the settings for a reply, which the model writes if a reducer needs one."""
    readers = {name: Reader(one, requests(sites, one.sites, one.tokens)) for name, one in reducers.items()}
    names = {site.name for reader in readers.values() for site, _ in reader.requests}
    edited = [site for edit in edits for site, _ in edit.requests]
    names |= {site.name for site in edited}
    names |= {host.name for site in edited if (host := host_of(site, sites.values()))}
    follows_reply = any(reader.needs_generation for reader in readers.values())
    needs_grad = any(reducer.needs_grad for reducer in reducers.values())
    if needs_grad and follows_reply:
        raise InputError("Gradients can't be taken during generation. Run those probes in separate calls.")
    if needs_grad and torch.is_inference_mode_enabled():
        raise InputError("Gradients can't be taken under torch.inference_mode(). Run this outside it.")
    settings = generate if follows_reply or always_generate else None
    final = sites.select("blocks.*.hook_resid_post")[-1]
    if needs_grad or settings:  # it is checked, since a reply chosen from NaN looks like any other
        names.add(final.name)
    return Plan(readers, list(edits), with_earlier(sites, names), final, settings, groupby, early_stop)


def with_earlier(sites: Sites, names: set[str]) -> list[Site]:
    """The named sites and those that they are measured from, in forward order."""
    names = names | {since for name in names if (since := sites[name].since)}
    return [site for site in sites.values() if site.name in names]


def requests(sites: Sites, selector: Any, tokens: Any) -> list[Request]:
    """`selector` may be a dict from selector to tokens, where sites differ in the tokens wanted."""
    pairs = selector.items() if isinstance(selector, Mapping) else [(selector, tokens)]
    wanted = {site.name: token_kinds(kinds) for pattern, kinds in pairs for site in sites.select(pattern)}
    return [(site, wanted[site.name]) for site in sites.values() if site.name in wanted]


def token_kinds(tokens: str | Iterable[str]) -> tuple[str, ...]:
    kinds = (tokens,) if isinstance(tokens, str) else tuple(tokens)
    if not kinds or not set(kinds) <= set(TOKEN_KINDS):
        raise InputError(f"tokens={tokens!r} isn't known. Choose one or several of {', '.join(TOKEN_KINDS)}.")
    return kinds


def require_sites(sites: Any, decorator: str) -> None:
    """Refuses a decorator that was used without its arguments, and so got the function itself."""
    if getattr(getattr(sites, "__code__", None), "co_argcount", 1) != 1:
        raise InputError(f"@vl.{decorator} needs its sites: @vl.{decorator}(sites='blocks.*.hook_visual').")
