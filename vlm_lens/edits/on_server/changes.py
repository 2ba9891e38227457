"""What the built-in edits do to one sample's activation."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlm_lens.adapters.tokens import ANSWER, IMAGE, role_mask
from vlm_lens.edits.on_server.selections import Selection, candidates
from vlm_lens.engine.context import Context
from vlm_lens.errors import InputError, SiteError

Rows = Float[Tensor, "token ..."]


class Change:
    """Subclasses give `new` for all the rows, and those that `where` doesn't choose stay as they were."""

    def __init__(self, where: Selection) -> None:
        self.where = where

    def new(self, x: Rows, chosen: Bool[Tensor, " token"], ctx: Context) -> Rows:
        raise NotImplementedError

    def __call__(self, x: Rows, ctx: Context) -> Rows:
        chosen = self.where(ctx)
        return torch.where(_along(chosen, x), self.new(x, chosen, ctx), x)


class Ablate(Change):
    """`source` has, by site, the mean or a pool of other photos' tokens. Without it the unchosen ones serve."""

    def __init__(
        self, where: Selection, method: str, source: dict[str, Tensor] | None, seed: int, same_draws: bool
    ) -> None:
        Change.__init__(self, where)
        self.method = method
        self.source = source
        self.seed = seed
        self.same_draws = same_draws  # for every sample, so that nothing at all depends on the photo

    def new(self, x: Rows, chosen: Bool[Tensor, " token"], ctx: Context) -> Rows:
        if self.method == "zero":
            return torch.zeros_like(x)
        pool = self._others(x, chosen, ctx) if self.source is None else self.source[str(ctx.site)].to(x)
        if self.method == "mean":
            return pool.mean(0).expand_as(x)
        generator = (
            torch.Generator().manual_seed(self.seed)
            if self.same_draws
            else ctx.generator(self.seed, shared=True)
        )
        drawn = torch.randint(len(pool), (len(x),), generator=generator)
        return pool[drawn.to(x.device)]

    def _others(self, x: Rows, chosen: Bool[Tensor, " token"], ctx: Context) -> Rows:
        others = candidates(ctx).to(x.device) & ~chosen
        if not others.any():
            raise InputError(
                f"{self.where} covers all of {ctx.sample_id}, so no other token is left to put in its place. Give "
                "ablate other photos as source=, or leave out `where` to ablate the whole photo."
            )
        return x[others]


class Patch:
    """`source` is what `Whole` gathered. With `numbered` it has only the positions that `where` chooses.

    At the sites in `prompted`, the source's tokens saw a prompt that nobody chose, so it must be the target's too.
    With `before_answer`, a forced answer's tokens have no twins in the source and stay as they are.
    """

    def __init__(
        self,
        where: Selection,
        source: dict[str, Tensor],
        prompted: list[str],
        *,
        both_ways: bool,
        numbered: bool,
        before_answer: bool,
    ) -> None:
        self.where = where
        self.source = source
        self.prompted = prompted
        self.both_ways = both_ways
        self.numbered = numbered
        self.before_answer = before_answer

    def __call__(self, x: Rows, ctx: Context) -> Rows:
        if ctx.step:  # the source has no reply
            return x
        rows = self._twinned(ctx).nonzero()[:, 0]
        ours = layout(ctx)[rows]
        theirs = self.source[f"layout {ctx.site}"]
        if not torch.equal(ours, theirs):
            raise InputError(
                f"At {ctx.site}, the source's {len(theirs)} tokens don't line up with the {len(ours)} of "
                f"{ctx.sample_id}. Resize the source to that photo's size, and for text give it a prompt as long."
            )
        if ctx.site in self.prompted and not torch.equal(
            seen_by_image(ctx, self.both_ways), self.source["seen"]
        ):
            raise InputError(
                f"At {ctx.site} the visual tokens have seen the prompt, and the source was run with another. Give "
                "patch(...) its prompt=."
            )
        source = x.index_copy(0, rows.to(x.device), self.source[str(ctx.site)].to(x))
        return torch.where(_along(self.where(ctx), x), source, x)

    def _twinned(self, ctx: Context) -> Bool[Tensor, " token"]:
        """The rows that the source has."""
        if self.numbered:
            return self.where.choose(ctx)
        if self.before_answer and ctx.space == "sequence":
            return ctx.index <= ctx.sample.last  # by place, since the prompt's own turns may be answers too
        return torch.ones(len(ctx.index), dtype=torch.bool)


class Shift(Change):
    """Adds one vector a site."""

    def __init__(self, where: Selection, shifts: dict[str, Tensor], strength: float) -> None:
        Change.__init__(self, where)
        self.shifts = shifts
        self.strength = strength

    def new(self, x: Rows, chosen: Bool[Tensor, " token"], ctx: Context) -> Rows:
        return x + self.strength * self.shifts[str(ctx.site)].to(x)


class OnlyHeads:
    """Another change, held to some heads at each site."""

    def __init__(self, change: Any, heads: dict[str, list[int]]) -> None:
        self.change = change
        self.heads = heads

    def __call__(self, x: Float[Tensor, "token head d"], ctx: Context) -> Float[Tensor, "token head d"]:
        return torch.where(_among_heads(self.heads[str(ctx.site)], x, ctx), self.change(x, ctx), x)


class Steer(Change):
    """Moves tokens along one direction a site, by an amount that `how` sets.

    `lines` has each site's unit direction and the centre from which tokens are measured.
    """

    def __init__(
        self,
        where: Selection,
        how: str,
        lines: dict[str, tuple[Tensor, Tensor]],
        strength: float,
        seed: int | None,
    ) -> None:
        Change.__init__(self, where)
        self.how = how
        self.lines = lines
        self.strength = strength
        self.seed = seed

    def new(self, x: Float[Tensor, "token d"], chosen: Tensor, ctx: Context) -> Float[Tensor, "token d"]:
        direction, centre = (part.to(x) for part in self.lines[str(ctx.site)])
        amount = (x - centre).norm(dim=-1) if self.how == "add" else -(x - centre) @ direction
        if self.how == "swap":  # a reflection, of one side only: the next site would otherwise undo it
            amount = 2 * amount.clamp(max=0)
            if not amount[chosen].any():
                ctx.idle = "no chosen token lies further along the old word than the new one. Try add_word."
        if self.seed is not None:
            direction = torch.randn(len(direction), generator=ctx.generator(self.seed, shared=True)).to(x)
            direction = direction / direction.norm()
        return x + self.strength * amount[:, None] * direction


class Filter(Change):
    """Removes spatial frequencies above `low` and up to `high`, in cycles a token, from each grid."""

    def __init__(self, where: Selection, low: float, high: float) -> None:
        Change.__init__(self, where)
        self.low = low
        self.high = high

    def new(self, x: Rows, chosen: Bool[Tensor, " token"], ctx: Context) -> Rows:
        if not (grids := ctx.grids):
            raise SiteError(f"The tokens at {ctx.site} have no place in the photo, so they have no spectrum.")
        for grid in grids:
            down, across = (torch.fft.fftfreq(side, dtype=torch.float64) for side in grid.shape)
            radius = torch.hypot(down[:, None], across) - 1e-9  # so that a cutoff such as 1/3 is met
            removed = ((radius > self.low) & (radius <= self.high)).to(x.device)
            grid = grid.to(x.device)
            spectrum = torch.fft.fft2(x[grid], dim=(0, 1)) * _along(removed, x[grid])
            x = x.index_put((grid,), x[grid] - torch.fft.ifft2(spectrum, dim=(0, 1)).real)
        return x


class BlockAttention:
    """Attention as if these keys were masked. A query that has no other key attends to nothing.

    `queries` narrows the rows to some visual tokens. `keys` is a selection, or kinds of token.
    """

    def __init__(self, queries: Selection | None, keys: Any, heads: list[int] | None) -> None:
        self.queries = queries
        self.keys = keys
        self.heads = heads

    def __call__(self, x: Float[Tensor, "query head key"], ctx: Context) -> Float[Tensor, "query head key"]:
        blocked = self._keys(ctx).to(x.device).expand_as(x)
        if self.queries is not None:
            blocked = blocked & self.queries(ctx)[:, None, None]
        if self.heads is not None:
            blocked = blocked & _among_heads(self.heads, x, ctx)
        lost = (blocked & (x > 0)).any(-1, keepdim=True)
        if not lost.any():
            ctx.idle = "those queries can't see those keys. Are they the wrong way round, or does the prompt lack them?"
        kept = x.masked_fill(blocked, 0)
        total = kept.sum(-1, keepdim=True)
        return torch.where(lost, kept / total.masked_fill(total == 0, 1), x)

    def _keys(self, ctx: Context) -> Bool[Tensor, " key"]:
        roles = ctx.key_roles
        if not isinstance(self.keys, tuple):
            every = torch.arange(len(ctx.sample.patches["visual"]))
            visual = Context(ctx.sample, None, ctx.scratch, ctx.where, every, ctx.step)
            visual.space = "visual"
            image = (roles == IMAGE).nonzero()[:, 0]
            chosen = self.keys(visual).cpu()
            # The hybrid has its visual tokens twice, and a self-attention layer of LW-GC has none.
            return (
                torch.zeros_like(roles).bool().index_put((image,), chosen.repeat(len(image) // len(chosen)))
            )
        return role_mask(roles, self.keys)


class Scale:
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: Rows, ctx: Context) -> Rows:
        return x * self.factor


def layout(ctx: Context) -> Int[Tensor, "token 7"]:
    """What must agree, row by row, for one sample's activation to stand in for another's."""
    patches = ctx.patches
    fields = [getattr(patches, name).long() for name in ("image", "frame", "tile", "row", "column", "used")]
    return torch.stack([*fields, ctx.mask("image").cpu().long()], -1)


def seen_by_image(ctx: Context, both_ways: bool) -> Int[Tensor, " pos"]:
    """The ids that visual tokens attend to: up to the last of them, or if the prompt attends both ways, all of it."""
    roles = ctx.sample.roles
    seen = roles != ANSWER if both_ways else (roles == IMAGE).flip(0).cumsum(0).flip(0) > 0
    return ctx.sample.ids[seen]


def _among_heads(
    heads: list[int], x: Float[Tensor, "token head any"], ctx: Context
) -> Bool[Tensor, "head 1"]:
    if max(heads) >= x.shape[1]:
        raise InputError(f"{ctx.site} has {x.shape[1]} heads, so there is no head {max(heads)}.")
    return torch.isin(torch.arange(x.shape[1]), torch.tensor(heads)).to(x.device)[:, None]


def _along(chosen: Tensor, x: Tensor) -> Tensor:
    return chosen.view(*chosen.shape, *[1] * (x.ndim - chosen.ndim))
