"""What a probe or edit knows beside its activation."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import GENERATED, IMAGE, Patches, Tokens, role_mask
from vlm_lens.engine.head import Head
from vlm_lens.errors import SiteError, UnsupportedModelError


class Context:
    """One sample at one site. `roles`, `boxes`, `patches` and `token_ids` line up with the rows of x.

    In a reducer's `update`, and in `objective`, there is no site and the rows are the whole sequence.

    step     the generation step, or for a vector objective the entry; 0 for the prompt
    grad     for `needs_grad` probes, the objective's gradient at x
    idle     an edit that found nothing to change here says why; if it says so at every site, that is an error
    scratch  a dict that lasts as long as the sample, for what is the same at every site
    """

    def __init__(
        self,
        sample: Tokens,
        head: Head | None,
        scratch: dict[Any, Any],
        where: Site | None = None,
        index: Int[Tensor, " token"] | None = None,
        step: int = 0,
    ) -> None:
        self.sample = sample
        self.scratch = scratch
        self.step = step
        self.where = where
        self._head = head
        self.index = torch.arange(len(sample)) if index is None else index
        self.site = where.name if where else None
        self.layer = where.layer if where else None
        self.space = where.space if where else "sequence"
        self.sample_id = sample.id
        self.metadata = sample.metadata
        self.labels = sample.labels
        self.grad: Tensor | None = None
        self.idle: str | None = None
        self.device = torch.device("cpu")  # the runner sets it to that of x

    @property
    def roles(self) -> Int[Tensor, " token"]:
        """Indices into `vl.ROLES`."""
        return self._roles.to(self.device)

    @property
    def _roles(self) -> Int[Tensor, " token"]:
        return (
            self.sample.roles[self.index] if self.space == "sequence" else torch.full_like(self.index, IMAGE)
        )

    def mask(self, *roles: str) -> Bool[Tensor, " token"]:
        """Which rows have one of these roles: `x[ctx.mask("image")]`."""
        return role_mask(self._roles, roles).to(self.device)

    @property
    def token_ids(self) -> Int[Tensor, " token"]:
        """-1 outside the sequence, and for generated tokens until the generation has ended."""
        if self.space != "sequence":
            return torch.full_like(self.index, -1).to(self.device)
        return self.sample.ids[self.index].to(self.device)

    @property
    def generated_ids(self) -> Int[Tensor, " token"]:
        return self.sample.ids[self.sample.roles == GENERATED]

    @property
    def patches(self) -> Patches:
        """Image, frame, tile and grid place of each row, on the CPU."""
        return self.sample.patches[self.space][self.index]

    @property
    def boxes(self) -> Float[Tensor, "token 4"]:
        return self.patches.boxes.to(self.device)

    @property
    def grids(self) -> list[Int[Tensor, "row column"]]:
        """Each tile, thumbnail or frame as indices into x: `x[grid]` is [row, column, d]."""
        grids: list[Tensor] = self._once("grids", lambda: self.patches.grids())
        if any((grid < 0).any() for grid in grids):
            raise SiteError(
                f"The tokens chosen at {self.site} leave holes in their grid. Use tokens='image'."
            )
        return grids

    @property
    def grid(self) -> Int[Tensor, "row column"]:
        if len(grids := self.grids) != 1:
            raise SiteError(f"{self.sample_id} has {len(grids)} grids at {self.site}. Loop over ctx.grids.")
        return grids[0]

    def pool(self, x: Float[Tensor, "token d"]) -> tuple[Float[Tensor, "cell d"], Patches]:
        """Visual tokens averaged onto the language model's own, with their places; NaN where none falls."""
        coarse = self.visual_patches
        if self.space in ("sequence", "visual"):
            return (x[role_mask(self._roles, ["image"]).nonzero()[:, 0].to(x.device)], coarse)
        rows = (self.cells >= 0).nonzero()[:, 0]
        cells = self.cells[rows]
        total = x.new_zeros(len(coarse), x.shape[-1]).index_add(0, cells.to(x.device), x[rows.to(x.device)])
        return total / torch.bincount(cells, minlength=len(coarse))[:, None].to(x.device), coarse

    @property
    def visual_patches(self) -> Patches:
        """The places of the language model's visual tokens, which `pool` averages onto."""
        patches = self.sample.patches["visual"]
        return patches[patches.used]

    @property
    def cells(self) -> Int[Tensor, " token"]:
        """For each row of a finer site, which of `visual_patches` it falls in, or -1. On the CPU."""
        cells: Tensor = self._once("cells", lambda: self.patches.cells(self.visual_patches))
        return cells

    def owners(self, space: str = "visual") -> Int[Tensor, " token"]:
        """For each row, which of the language model's visual tokens it is or falls in, or -1. On the CPU."""
        theirs = self.sample.patches[space]
        ours = self.sample.patches[self.space]
        if self.space == "sequence":
            image = self.sample.roles == IMAGE
            return torch.where(image, image.cumsum(0) - 1, -1)[self.index]
        if self.space == space or (len(ours) == len(theirs) and not ours.placed.any()):
            return self.index
        owners: Tensor = self._once(f"owners in {space}", lambda: self.patches.cells(theirs))
        return owners

    @property
    def key_roles(self) -> Int[Tensor, " key"]:
        """At a language model's pattern site, the role of each key."""
        if self._key_space() == "sequence":
            roles = torch.cat([torch.full((self.injected_keys,), IMAGE), self.sample.roles])
            return roles[: len(self.key_patches)]
        return torch.full((len(self.key_patches),), IMAGE)

    @property
    def injected_keys(self) -> int:
        """How many visual keys come before the sequence's own, as in LW-AT and the hybrid."""
        return len(self.sample.patches["visual"]) if self.where and self.where.injector else 0

    @property
    def key_patches(self) -> Patches:
        patches = self.sample.patches[self._key_space()]
        if self.injected_keys:
            patches = Patches.join([self.sample.patches["visual"], patches])
        # The last generated token is never a key, since it never enters the model.
        ended = self._key_space() == "sequence" and self.scratch.get("ended")
        return patches[:-1] if ended else patches

    def generator(self, seed: int = 0, *, shared: bool = False) -> torch.Generator:
        """Random numbers keyed by the seed, the sample's content, the site and the step, never by order.

        `shared` gives the same numbers at every site and step: to choose the same tokens in each layer, say.
        """
        key = (self.sample.key + seed * 0x9E3779B97F4A7C15) % 2**63
        for part in [] if shared else [self.step, *(self.site or "").encode()]:
            key = (key * 6364136223846793005 + part) % (2**61 - 1)
        return torch.Generator().manual_seed(key)

    @property
    def head(self) -> Head:
        if self._head is None:
            raise UnsupportedModelError("This batch's model has no weights here, so it can't unembed.")
        return self._head

    def unembed(self, h: Float[Tensor, "*token d"]) -> Float[Tensor, "*token vocab"]:
        """The model's final norm, output layer and any soft cap."""
        return self.head.unembed(h)

    def unembed_rows(self, ids: Any = None) -> Float[Tensor, "item d"]:
        """The unembedding of these token ids, or of the whole vocabulary."""
        return self.head.rows(None if ids is None else torch.as_tensor(ids)).to(self.device, torch.float32)

    def _key_space(self) -> str:
        if self.where is None or self.where.keys is None or self.where.part != "language":
            raise SiteError(f"Only the language model's pattern sites describe their keys, not {self.site}.")
        return self.where.keys

    def _once(self, what: str, compute: Any) -> Any:
        key = (what, self.space, tuple(self.index.tolist()))
        if key not in self.scratch:
            self.scratch[key] = compute()
        return self.scratch[key]

    def __repr__(self) -> str:
        return f"Context({self.sample_id!r} at {self.site}, {len(self.index)} tokens, step {self.step})"
