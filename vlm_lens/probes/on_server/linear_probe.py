"""The examples that a linear probe is fitted on: activations, each with a class."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlm_lens.engine.collector import PLACES, Collector
from vlm_lens.engine.context import Context
from vlm_lens.engine.labels import mask_names
from vlm_lens.engine.plan import Request
from vlm_lens.errors import InputError

OTHER = "other"  # the class of all that isn't the one named mask
WHICH_MASK = "Pass per='patch' to read each patch's mask, or name one mask to read whether a photo has it."


class ExampleReducer(Collector):
    """A sample's entry has a `record` of its rows at each site, their `classes`, and its photos' `pixel_hashes`."""

    def __init__(self, requests: list[Request], label: str | None, per: str, patches: int, seed: int) -> None:
        Collector.__init__(self, requests, "grid" if per == "patch" else "mean")
        self.label = label
        self.patches = patches
        self.seed = seed

    def masks(self, ctx: Context) -> dict[str, Tensor]:
        """A mask that is named stands alone, so that others may overlap it."""
        masks = Collector.masks(self, ctx)
        return {name: mask for name, mask in masks.items() if self.label in (None, name)}

    def entry(self, readings: dict[str, Any], ctx: Context) -> dict[str, Any]:
        whole = Collector.entry(self, readings, ctx)
        record = {site: whole["record"][site].flatten(1) for site in readings}
        classes = self._classes(whole["record"], whole["about"]["masks"], ctx)
        usable = torch.stack([~x.isnan().any(1) for x in record.values()]).all(0)
        usable &= torch.tensor([name is not None for name in classes])
        order = torch.randperm(len(classes), generator=ctx.generator(self.seed, shared=True))
        rows = order[usable[order]][: self.patches].sort().values
        return {
            "id": ctx.sample_id,
            "is_field": (self.label or "label") in _plain_fields(ctx),
            "pixel_hashes": whole["about"]["pixel_hashes"],
            "record": {site: x[rows] for site, x in record.items()},
            "classes": [classes[row] for row in rows.tolist()],
        }

    def _classes(self, record: dict[str, Tensor], masks: list[str], ctx: Context) -> list[str | None]:
        found = record["0/places"][:, PLACES.index("label")].tolist()
        fields = _plain_fields(ctx)
        if (self.label or "label") in fields:
            return [class_name(fields[self.label or "label"])] * len(found)
        if not isinstance(ctx.labels, Mapping):
            raise InputError(
                f"{ctx.sample_id} has no {self.label or 'label'!r} in its metadata or labels. It has "
                f"{[*fields]}. Give None for a sample without a class."
            )
        if self.pool == "mean":
            if self.label is None:
                raise InputError(f"{ctx.sample_id} has no one label. {WHICH_MASK}")
            return [self.label if masks else OTHER]
        placed = (~record["0/boxes"][:, 0].isnan()).tolist()
        rest = None if self.label is None else OTHER
        return [masks[n] if n >= 0 else rest if has else None for n, has in zip(found, placed, strict=True)]


def _plain_fields(ctx: Context) -> dict[str, Any]:
    if not isinstance(ctx.labels, Mapping):
        return {**ctx.metadata} if ctx.labels is None else {**ctx.metadata, "label": ctx.labels}
    masks = mask_names(ctx.labels)
    return {**{name: value for name, value in ctx.labels.items() if name not in masks}, **ctx.metadata}


def class_name(value: Any) -> str | None:
    """Classes are named by text. None and NaN are no class."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float) and value.is_integer():  # as in a table's column that has gaps
        value = int(value)
    if not isinstance(value, str | int):
        raise InputError(
            f"A linear probe reads classes, given as text or whole numbers, not {value!r:.60}. Put a quantity "
            "into bins first."
        )
    return str(value)
