"""The reducer that keeps activations themselves, with what each row is.

A sample's record has a tensor for each site. Sites with the same rows share a table, numbered from 0:

N/places   whole numbers, with a column for each of PLACES; -1 where there is none
N/boxes    x0, y0, x1, y1 and the label's share of that box; NaN where there is none
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.tokens import IMAGE, Patches
from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.labels import label_boxes, read_masks
from vlm_lens.engine.plan import Request
from vlm_lens.engine.reducers import Reducer
from vlm_lens.errors import InputError, SiteError

POOLS = (None, "mean", "grid")
GRID = ("image", "frame", "tile", "row", "column", "overview")
PLACES = ("role", "position", "token_id", *GRID, "label")  # a label is a number among the sample's masks


class Collector(Reducer):
    """The state is a list with an entry for each sample: its "record", and "about" it what the model's side knows."""

    def __init__(self, requests: list[Request], pool: str | None) -> None:
        self.sites = {site.name: tokens for site, tokens in requests}
        self.pool = check_pool(pool)
        self.tables: dict[str, int] = {}  # by site
        kinds: dict[Any, int] = {}
        for site, tokens in requests:
            if site.is_pattern:
                raise SiteError(
                    f"{site.name} is an attention pattern, whose rows differ in length. Choose other sites, and "
                    "read patterns with a probe or run_with_cache."
                )
            if pool == "grid":
                if not {"image", "all"} & set(tokens):
                    raise InputError("pool='grid' is for visual tokens. Use tokens='image', or another pool.")
                self.sites[site.name] = ("image",)
            kind = None if pool == "grid" else (site.space, tokens)
            self.tables[site.name] = kinds.setdefault(kind, len(kinds))

    def read_batch(
        self, x: Float[Tensor, "batch token ..."], batch: BatchContext
    ) -> list[tuple[Tensor, Context]]:
        """Each sample's rows, with the context that describes them. They leave the device together."""
        # The model's precision, unless the site itself is computed in a finer one.
        narrow = batch.contexts[0].head.dtype
        dtype = narrow if is_exact_in(x, narrow) else x.dtype
        counts = batch.counts
        if self.pool == "mean":
            x = (x.flatten(2).sum(1) / batch.valid.sum(1, keepdim=True)).reshape(len(x), 1, *x.shape[2:])
            counts = [1] * len(x)
        elif self.pool == "grid":
            x = batch.pool(x.flatten(2)).unflatten(2, x.shape[2:])
            counts = [len(ctx.visual_patches) for ctx in batch.contexts]
        samples = zip(x.to(dtype).cpu(), counts, batch.contexts, strict=True)
        return [(rows[:count], ctx) for rows, count, ctx in samples]

    def split(self, readings: dict[str, Any], batch: BatchContext) -> list[Any]:
        return [{site: found[item] for site, found in readings.items()} for item in range(len(batch))]

    def masks(self, ctx: Context) -> dict[str, Tensor]:
        """Those that label the sample's rows, by name. An empty one says that the photo lacks the thing."""
        return {name: mask for name, mask in read_masks(ctx.sample).items() if mask.any()}

    def entry(self, readings: dict[str, tuple[Tensor, Context]], ctx: Context) -> dict[str, Any]:
        masks = self.masks(ctx)
        record = {site: x for site, (x, _) in readings.items()}
        for table, where in {self.tables[site]: where for site, (_, where) in readings.items()}.items():
            record.update(describe_rows(table, *self._rows(where), list(masks.values())))
        about = {
            "masks": list(masks),
            "sizes": list(ctx.sample.sizes),
            "pixel_hashes": list(ctx.sample.photo_hashes),
        }
        return {"about": about, "record": record}

    def update(self, state: Any, readings: dict[str, Any], ctx: Context) -> list[dict[str, Any]]:
        kept: list[dict[str, Any]] = [] if state is None else state
        kept.append(self.entry(readings, ctx))
        return kept

    def merge(self, a: list[dict[str, Any]], b: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return a + b

    def _rows(self, ctx: Context) -> tuple[Patches, dict[str, Tensor]]:
        if self.pool == "grid":
            cells = ctx.sample.patches["visual"]
            return cells[cells.used], {"role": torch.tensor(IMAGE), "position": cells.used.nonzero()[:, 0]}
        if self.pool == "mean":
            roles = ctx.roles.unique()
            return Patches(1), {"role": roles} if len(roles) == 1 else {}
        return ctx.patches, {"role": ctx.roles, "position": ctx.index, "token_id": ctx.token_ids}


def check_pool(pool: str | None) -> str | None:
    if pool not in POOLS:
        raise InputError(f"pool is 'mean' or 'grid', or None for each token, not {pool!r}.")
    return pool


def describe_rows(
    table: int, patches: Patches, known: dict[str, Tensor], masks: list[Tensor]
) -> dict[str, Tensor]:
    """A table's two tensors. `known` has those of PLACES that neither the patches nor the masks tell."""
    label, cover = label_boxes(masks, patches.boxes)
    columns = {**{name: getattr(patches, name) for name in GRID}, **known, "label": label}
    places = [columns.get(name, torch.tensor(-1)).cpu().int().expand(len(patches)) for name in PLACES]
    return {
        f"{table}/places": torch.stack(places, 1),
        f"{table}/boxes": torch.cat([patches.boxes.float(), cover[:, None]], 1),
    }


def is_exact_in(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether a float32 activation can be kept in this narrower type with no loss."""
    return x.dtype == torch.float32 != dtype and bool(((x.to(dtype) == x) | x.isnan()).all())
