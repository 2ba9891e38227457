"""The attention of each new token's query, summed over segments of the keys."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlm_lens.adapters.tokens import role_mask
from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.padding import stack_on_one_device
from vlm_lens.engine.reducers import Measuring
from vlm_lens.errors import InputError
from vlm_lens.stats.moments import pad_alike

SEGMENTS = ("system", "template", "image", "text", "generated")


class AttentionMassReducer(Measuring):
    """Keeps the mass of each segment and frame, averaged over heads, for each step and site until the reply ends."""

    tokens = "last"
    needs_generation = True
    each_step = True

    def __init__(self, sites: list[str], segments: dict[str, Any], reduce: str) -> None:
        self.sites = sites
        self.segments = segments
        self.reduce = reduce

    def read_batch(self, x: Float[Tensor, "batch 1 head key"], batch: BatchContext) -> Tensor:
        keys = (batch.where.keys, bool(batch.where.injector)) if batch.where else None
        if keys not in batch.scratch:  # always at step 0
            batch.scratch[keys] = self._prompt_columns(batch)
        prompt = batch.scratch[keys]
        columns: Tensor = batch.once(keys, lambda: _with_generated(prompt.to(x.device), x.shape[-1]))
        return x.mean(2) @ columns

    def split(self, readings: dict[str, Any], batch: BatchContext) -> list[Any]:
        mass = stack_on_one_device(torch.cat(steps, 1) for steps in readings.values()).cpu()
        return [{"mass": mass[:, item, :steps]} for item, steps in enumerate(batch.steps)]

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        mass = readings["mass"]
        by_step, by_frame = mass.tensor_split([len(SEGMENTS) + len(self.segments)], dim=-1)
        present = _frames(ctx.sample.patches["visual"], ctx).any(0)
        by_frame = by_frame[..., : present.numel()].mean(1).reshape(len(mass), *present.shape)
        return {
            "mass": by_step.mean(1),
            "by_step": by_step.clone(),
            "by_image": by_frame.sum(-1),
            "by_frame": by_frame.masked_fill(~present, torch.nan),
        }

    def _prompt_columns(self, batch: BatchContext) -> Float[Tensor, "batch key column"]:
        own = [self._columns(ctx) for ctx in batch.contexts]
        keys = max(len(columns) for columns in own)
        joined = torch.stack(pad_alike([_with_generated(columns, keys) for columns in own], 0))
        for item, ctx in enumerate(batch.contexts):
            if ctx.where and ctx.where.keys != "sequence" and not ctx.sample.sizes:
                joined[item] = torch.nan  # cross-attention to a blank, which is discarded
        return joined.to(batch.device)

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


def _with_generated(columns: Float[Tensor, "... given column"], keys: int) -> Float[Tensor, "... key column"]:
    """The keys after a prompt's are generated tokens, or padding that has no weight."""
    longer = torch.nn.functional.pad(columns, (0, 0, 0, keys - columns.shape[-2]))
    longer[..., columns.shape[-2] :, SEGMENTS.index("generated")] = 1
    return longer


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
