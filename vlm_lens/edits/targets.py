"""What an edit acts on: its sites, its tokens or positions, and its heads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.adapters.tokens import ROLES
from vlm_lens.edits.making import made, token_sites
from vlm_lens.edits.on_server.changes import OnlyHeads
from vlm_lens.edits.on_server.selections import Everything, Positions, Selection
from vlm_lens.edits.regions import as_selection
from vlm_lens.engine.edit import Edit
from vlm_lens.engine.plan import Kinds, token_kinds
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.hooked_vlm import HookedVLM

Numbers = int | Iterable[int]
Heads = Numbers | Mapping[int, Numbers]
VISUAL = ("image",)
INPUT = tuple(role for role in ROLES if role != "generated")  # "all" would go on through a reply
HEAD_OUTPUTS = "blocks.*.attn.hook_z"


@dataclass
class Target:
    """Made by `find_target`.

    Attributes:
        tokens: The kinds of token that the edit gets.
        chosen: Those among them that it changes.
        positions: The same, if they were given by number.
        heads: By site, or None for all.
        named: What the edit's name must say of this.
    """

    sites: list[str]
    tokens: tuple[str, ...]
    chosen: Selection
    positions: Positions | None
    heads: dict[str, list[int]] | None
    named: dict[str, Any]

    def make_edit(self, model: HookedVLM, name: str, change: Callable[..., Tensor]) -> Edit:
        change = change if self.heads is None else OnlyHeads(change, self.heads)
        return made(model, name, change, self.sites, self.tokens)


def find_target(
    model: HookedVLM,
    where: Selection | None,
    sites: Selector | None,
    tokens: Kinds | None,
    positions: Numbers | None,
    heads: Heads | None = None,
) -> Target:
    """By default visual tokens where they enter the language model, or with `heads` their output at every token."""
    if positions is not None and (where is not None or tokens is not None):
        raise InputError("positions says which tokens are meant. Leave out `where` and tokens.")
    numbered = None if positions is None else Positions(whole_numbers("positions", positions, signed=True))
    usual = INPUT if numbered else ("all",) if heads is not None and where is None else VISUAL
    kinds = usual if tokens is None else token_kinds(tokens)
    sites = HEAD_OUTPUTS if sites is None and heads is not None else sites
    names = token_sites(model, sites, visual=kinds == VISUAL)
    if sites is None and kinds != VISUAL:
        raise InputError("For text, name the sites, such as 'blocks.10.hook_resid_post'.")
    found = [model.sites[name] for name in names]
    if numbered and (others := [site.name for site in found if site.space != "sequence"]):
        raise SiteError(f"{others[0]} has visual tokens, not positions. Choose them with vl.edits.patches.")
    by_site = None if heads is None else _heads_by_site(found, heads)
    chosen = as_selection(where) if where is not None or kinds == VISUAL else numbered or Everything()
    named = {"positions": numbered and numbered.numbers, "heads": _describe_heads(found, by_site)}
    return Target(list(by_site or names), kinds, chosen, numbered, by_site, named)


def whole_numbers(name: str, given: Any, signed: bool = False) -> list[int]:
    """One number or several, sorted. Only `signed` ones may be negative."""
    numbers = given.tolist() if hasattr(given, "tolist") else given
    numbers = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in numbers)
    if not numbers or not whole or (min(numbers) < 0 and not signed):
        kind = "a whole number" if signed else "a whole number from 0"
        raise InputError(f"{name} takes {kind}, or several, such as range(4, 8); not {given!r:.60}.")
    return sorted({int(n) for n in numbers})


def _heads_by_site(sites: list[Site], heads: Heads) -> dict[str, list[int]]:
    if headless := [site.name for site in sites if not site.heads]:
        raise SiteError(f"{headless[0]} has no heads. Name sites that do, such as '{HEAD_OUTPUTS}'.")
    if not isinstance(heads, Mapping):
        return dict.fromkeys((site.name for site in sites), whole_numbers("heads", heads))
    if missing := set(whole_numbers("heads", list(heads))) - {site.layer for site in sites}:
        raise SiteError(f"heads names layer {min(missing)}, which none of the edit's sites is in.")
    return {
        site.name: whole_numbers("heads", heads[site.layer or 0]) for site in sites if site.layer in heads
    }


def _describe_heads(sites: list[Site], heads: dict[str, list[int]] | None) -> Any:
    if heads is None:
        return None
    by_layer = {site.layer: heads[site.name] for site in sites if site.name in heads}
    first = next(iter(by_layer.values()))
    return first if all(some == first for some in by_layer.values()) else by_layer
