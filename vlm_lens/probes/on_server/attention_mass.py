"""The attention of each new token's query, summed over segments of the keys."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlm_lens.adapters.tokens import role_mask
from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Measuring
from vlm_lens.errors import InputError

SEGMENTS = ("system", "template", "image", "text", "generated")


class AttentionMassReducer(Measuring):
    """Keeps one row of weights a step and site, averaged over heads, until the reply ends."""

    tokens = "last"
    needs_generation = True
    each_step = True

    def __init__(self, sites: list[str], segments: dict[str, Any], reduce: str) -> None:
        self.sites = sites
        self.segments = segments
        self.reduce = reduce

    def read(self, x: Float[Tensor, "1 head key"], ctx: Context) -> tuple[Tensor, Tensor]:
        key = (id(self), ctx.where and ctx.where.keys)
        if key not in ctx.scratch:  # always at step 0
            ctx.scratch[key] = self._columns(ctx)
        if key[1] != "sequence" and not ctx.sample.sizes:  # cross-attention to a blank, which is discarded
            x = x * torch.nan
        return x.mean((0, 1)), ctx.scratch[key]

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        mass = torch.stack([_summed([row for row, _ in steps], steps[0][1]) for steps in readings.values()])
        by_step, by_frame = mass.tensor_split([len(SEGMENTS) + len(self.segments)], dim=-1)
        present = _frames(ctx.sample.patches["visual"], ctx).any(0)
        by_frame = by_frame.mean(1).reshape(len(mass), *present.shape)
        return {
            "mass": by_step.mean(1),
            "by_step": by_step,
            "by_image": by_frame.sum(-1),
            "by_frame": by_frame.masked_fill(~present, torch.nan),
        }

    def _columns(self, ctx: Context) -> Float[Tensor, "key column"]:
        """Which of the prompt's keys each segment holds, then which each frame of each image holds."""
        roles = ctx.key_roles
        masks = [role_mask(roles, [name]) for name in SEGMENTS]
        taken = torch.zeros_like(masks[0])
        for name, segment in self.segments.items():
            own = _own_segment(name, segment, ctx)
            if (own & taken).any():
                raise InputError(
                    f"The segment {name!r} overlaps another in {ctx.sample_id}. Segments must be apart."
                )
            masks = [*(mask & ~own for mask in masks), own]
            taken = taken | own
        return torch.cat([torch.stack(masks, -1), _frames(ctx.key_patches, ctx).flatten(1)], -1).float()


def _summed(rows: list[Tensor], columns: Float[Tensor, "key column"]) -> Float[Tensor, "step column"]:
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).cpu()
    mass = weights[:, : len(columns)] @ columns
    mass[:, SEGMENTS.index("generated")] += weights[:, len(columns) :].sum(-1)
    return mass


def _frames(patches: Any, ctx: Context) -> Bool[Tensor, "key image frame"]:
    known = ctx.sample.patches["visual"].frame
    frames = torch.arange(max(int(known.max()) + 1, 1) if len(known) else 1)
    in_image = patches.image[:, None] == torch.arange(len(ctx.sample.sizes))
    return in_image[:, :, None] & (patches.frame.clamp(min=0)[:, None] == frames)[:, None]  # type: ignore[no-any-return]


def _own_segment(name: str, segment: Any, ctx: Context) -> Bool[Tensor, " key"]:
    """A function of ctx, a pixel box, or {"spellings": runs of token ids}."""
    roles = ctx.key_roles
    if callable(segment):
        mask = torch.as_tensor(segment(ctx)).cpu()
        if mask.dtype != torch.bool or mask.shape != roles.shape:
            raise InputError(
                f"The segment {name!r} must return {len(roles)} booleans, one for each of ctx.key_roles."
            )
        return mask
    if not isinstance(segment, dict):
        boxes = ctx.key_patches.boxes
        box = torch.tensor(segment)
        centre = (boxes[:, :2] + boxes[:, 2:]) / 2
        mask = ((centre >= box[:2]) & (centre < box[2:])).all(-1)
        among = role_mask(roles, ["image"])
    else:
        mask = torch.zeros(len(roles), dtype=torch.bool)
        among = role_mask(roles, ["system", "text"])
        ids = ([-1] * ctx.injected_keys + ctx.sample.ids.tolist())[: len(roles)]
        for run in segment["spellings"]:
            for start in (i for i in among.nonzero()[:, 0].tolist() if ids[i : i + len(run)] == run):
                mask[start : start + len(run)] = True
    if among.any() and not mask.any():
        raise InputError(f"The segment {name!r} holds no token of {ctx.sample_id}. Check its words or box.")
    return mask
