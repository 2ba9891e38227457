"""Resolves probes and edits against a model's sites, refusing what can't work before anything runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Sites
from vlm_lens.adapters.tokens import ROLES
from vlm_lens.engine.generation import step_by_step
from vlm_lens.engine.plan import Plan, Reader, Request, host_of
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.decoding import MORE_OUTPUT, check_decoding

TOKEN_KINDS = ("all", "text", "last", *ROLES)
DEFAULT_NEW_TOKENS = 20


def make_plan(
    sites: Sites,
    reducers: Mapping[str, Any],
    edits: Iterable[Any] = (),
    generate: dict[str, Any] | None = None,
    groupby: str | None = None,
    early_stop: bool = True,
) -> Plan:
    readers = {name: _reader(sites, name, reducer) for name, reducer in reducers.items()}
    changes = []
    for edit in edits:
        changes.append(change_of(sites, edit))
        require_singly(edit, changes[-1][2])
    names = {site.name for reader in readers.values() for site, _ in reader.requests}
    edited = [site for _, _, requests in changes for site, _ in requests]
    names |= {site.name for site in edited}
    names |= {host.name for site in edited if (host := host_of(site, sites.values()))}
    generates = any(reader.needs_generation for reader in readers.values())
    final = sites.select("blocks.*.hook_resid_post")[-1]
    if any(reader.needs_grad for reader in readers.values()):
        if generates:
            raise InputError(
                "Gradients can't be taken during generation. Run those probes in separate calls."
            )
        if torch.is_inference_mode_enabled():
            raise InputError("Gradients can't be taken under torch.inference_mode(). Run this outside it.")
        names.add(final.name)
    settings = _generation(generate) if generates or isinstance(generate, Mapping) or generate else None
    if settings:
        names.add(final.name)  # checked, since a reply chosen from NaN looks like any other
    return Plan(readers, changes, with_earlier(sites, names), final, settings, groupby, early_stop)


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


def _reader(sites: Sites, name: str, reducer: Any) -> Reader:
    if isinstance(reducer, type):
        raise InputError(f"This probe is a class. Pass an instance: {reducer.__name__}().")
    if missing := [part for part in ("sites", "read", "update", "merge") if not hasattr(reducer, part)]:
        raise InputError(
            f"{name!r} isn't a probe: it lacks {', '.join(missing)}. Decorate a function with @vl.probe(sites=...), "
            "and pass edits as edits=[...]."
        )
    return Reader(reducer, requests(sites, reducer.sites, getattr(reducer, "tokens", "all")))


def change_of(sites: Sites, edit: Any) -> tuple[str, Any, list[Request]]:
    if not hasattr(edit, "apply"):
        raise InputError(f"{edit!r} isn't an edit. Decorate a function with @vl.edit(sites=...).")
    wanted = requests(sites, edit.sites, getattr(edit, "tokens", "all"))
    for site, _ in wanted:
        if not site.writable:
            raise SiteError(f"{site.name} is read-only. `model.sites` shows the sites that take edits.")
    # An edit of every token, or of the text, goes on through the reply.
    wanted = [
        (site, (*kinds, "generated") if {"all", "text"} & {*kinds} else kinds) for site, kinds in wanted
    ]
    return getattr(edit, "name", type(edit).__name__), edit.apply, wanted


def require_singly(edit: Any, wanted: list[Request]) -> None:
    if len(wanted) > 1 and (reason := getattr(edit, "only_singly", None)):
        raise InputError(
            f"{edit.name} can act at only one site at a time: {reason} Name one, or sweep by site."
        )


def _generation(settings: Any) -> dict[str, Any]:
    settings = {} if settings is None or isinstance(settings, bool) else settings
    if not isinstance(settings, Mapping):
        raise InputError(f"generate takes settings such as {{'max_new_tokens': 20}}, not {settings!r}.")
    if unsupported := {"stop_strings", "stopping_criteria", *MORE_OUTPUT} & settings.keys():
        raise InputError(
            f"Probes can't follow a generation with {min(unsupported)}. Use eos_token_id to end replies."
        )
    check_decoding(settings, also=("seed",))
    return step_by_step({"do_sample": False, "max_new_tokens": DEFAULT_NEW_TOKENS, **settings})
