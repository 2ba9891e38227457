"""What the functions that make edits share: checking their arguments, and naming the edit."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.engine.edit import Edit, plan_edit
from vlm_lens.engine.plan import Kinds
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.hooked_vlm import HookedVLM, require_model


def token_sites(model: HookedVLM, sites: Selector | None, visual: bool = True) -> list[str]:
    """Sites that hold one activation a token; by default, all through which the photo enters the language model."""
    require_model(model)
    chosen: list[Site] = model.sites.select(model.sites.visual_inputs if sites is None else sites)
    for site in chosen:
        if site.is_pattern:
            raise SiteError(f"{site.name} is an attention pattern. Edit it with vl.edits.block_attention.")
        if visual and site.text:
            raise SiteError(f"{site.name} holds only text. Give tokens=, or edit blocks.0.hook_resid_pre.")
        if visual and site.space == "sequence" and not model.adapter.in_context:
            raise SiteError(
                f"{site.name} holds only text in this model. Edit blocks.*.hook_visual, or give tokens=."
            )
    return [site.name for site in chosen]


def made(
    model: HookedVLM, name: str, apply: Callable[..., Tensor], sites: list[str], tokens: Kinds = "image"
) -> Edit:
    edit = Edit(apply, sites, tokens, name=name)
    plan_edit(edit, model.sites, singly=True)  # refuses a read-only site now
    return edit


def called(function: str, *given: Any, **options: Any) -> str:
    """The call as it goes into a result's provenance. Options that are None are left out."""
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"{function}({', '.join([*(repr(value) for value in given if value is not None), *named])})"


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r:.60}.")
    return float(value)
