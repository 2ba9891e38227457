"""Gemma 3: a photo stretched to a square and average-pooled; pan-and-scan adds crops after it."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from vlm_lens.adapters.base import Adapter, Size
from vlm_lens.adapters.blocks import Block
from vlm_lens.adapters.geometry import Box, grid, shrink, whole
from vlm_lens.adapters.tokens import Patches

SANDWICH = Block(
    attn_out="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out="post_feedforward_layernorm",
)
CROP_SETTINGS = ("min_crop_size", "max_num_crops", "min_ratio_to_activate")


class Gemma3(Adapter):
    model_types = ("gemma3",)
    language_block = SANDWICH
    untiled: ClassVar = {"do_pan_and_scan": False}

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        pixels, patch = inputs["pixel_values"].shape[-1], self.config.vision_config.patch_size
        crops = [self._crops(size) if len(inputs["pixel_values"]) > len(sizes) else [] for size in sizes]

        def views(side: int) -> Patches:
            grids = []
            for image, size in enumerate(sizes):
                for tile, region in enumerate([whole(size), *crops[image]]):
                    seen, overview = (
                        shrink(region, 1 - pixels % patch / pixels),
                        tile == 0 < len(crops[image]),
                    )
                    grids.append(grid(side, side, seen, size, image=image, tile=tile, overview=overview))
            return Patches.join(grids)

        cells = views(round(self.config.mm_tokens_per_image**0.5))
        return {"tower": views(pixels // patch), "projector": cells, "visual": cells}

    def _crops(self, size: Size) -> list[Box]:
        """Lets the processor cut pictures of x and of y, so that its rule isn't written twice."""
        images = self.processor.image_processor
        given = {**self.processor.images_kwargs, **self.processor_kwargs}
        settings = [given[f"pan_and_scan_{name}"] for name in CROP_SETTINGS]
        planes = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="xy")
        xs, ys = (images.pan_and_scan_batched(plane, *settings) for plane in planes)
        return [
            (int(x[0, 0]), int(y[0, 0]), int(x[0, -1]) + 1, int(y[-1, 0]) + 1)
            for x, y in zip(xs, ys, strict=True)
        ]
