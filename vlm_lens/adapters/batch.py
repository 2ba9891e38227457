"""Prepared samples, padded on the left into the tensors that the model takes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from PIL import Image
from torch import Tensor

from vlm_lens.adapters.sites import Sites
from vlm_lens.adapters.tokens import Patches, Tokens, pad_and_join, role_mask
from vlm_lens.data.video import Clip
from vlm_lens.errors import SiteError


@dataclass(repr=False)
class Prepared:
    """One sample as the processor gave it. With `videos`, `photos` holds the first frame of each.

    `text` is what the model reads: the templated prompt, with one placeholder a picture, and any forced answer.
    """

    inputs: dict[str, Any]
    tokens: Tokens
    photos: list[Image.Image]
    text: str
    videos: list[Clip] = field(default_factory=list)
    answer: str = ""  # the forced one
    unanswered: Prepared | None = None  # what a reply starts from, where that is the sample's own gold answer

    def __repr__(self) -> str:
        return f"Prepared({self.tokens!r})"


@dataclass(repr=False)
class Batch:
    """`inputs` is what the Hugging Face model takes; the rest says what each token is. It holds no weights."""

    inputs: dict[str, Any]
    prepared: list[Prepared]
    sites: Sites

    def __len__(self) -> int:
        return len(self.prepared)

    @property
    def shape(self) -> torch.Size:
        """[batch, pos], so that TransformerLens's patching helpers take a batch where they expect tokens."""
        return self.roles.shape

    @property
    def generation_inputs(self) -> dict[str, Any]:
        """`generate` finds positions from the mask by itself, and PaliGemma's would shift given ones."""
        return {name: value for name, value in self.inputs.items() if name != "position_ids"}

    @torch.inference_mode(False)
    def to(self, device: torch.device | str) -> Batch:
        """This batch with its inputs on that device."""
        return replace(self, inputs={name: value.to(device) for name, value in self.inputs.items()})

    @property
    def samples(self) -> list[Tokens]:
        return [item.tokens for item in self.prepared]

    @property
    def photos(self) -> list[list[Image.Image]]:
        return [item.photos for item in self.prepared]

    @property
    def roles(self) -> Int[Tensor, "batch pos"]:
        """Indices into `vl.ROLES`, and -1 on padding."""
        return pad_and_join([sample.roles[None] for sample in self.samples], left=True, value=-1)

    def mask(self, *roles: str) -> Bool[Tensor, "batch pos"]:
        """Where the tokens of these roles are, for indexing a cached activation."""
        return role_mask(self.roles, roles)

    def patches(self, site: str) -> list[Patches]:
        """Per sample, the visual tokens at a site, in that site's own order."""
        space = self.sites[site].space
        if space != "sequence":
            return [sample.patches.get(space, Patches(0)) for sample in self.samples]
        if any(sample.sizes and not role_mask(sample.roles, ["image"]).any() for sample in self.samples):
            raise SiteError(f"{site} holds only text in this model. Its visual tokens are at hook_visual.")
        return [sample.patches[space][role_mask(sample.roles, ["image"])] for sample in self.samples]

    def boxes(self, site: str) -> list[Float[Tensor, "token 4"]]:
        """Per sample, x0, y0, x1, y1 of each visual token in its photo's pixels; NaN if it has no place."""
        return [patches.boxes for patches in self.patches(site)]

    def __repr__(self) -> str:
        count = sum(len(item.photos) for item in self.prepared)
        kind = "video" if any(item.videos for item in self.prepared) else "photo"
        visual = sum(int(sample.patches["visual"].used.sum()) for sample in self.samples)
        return (
            f"Batch({len(self)} sample(s), {count} {kind}(s), {self.roles.shape[1]} positions, "
            f"{visual} visual tokens)"
        )
