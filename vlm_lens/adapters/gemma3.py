"""Gemma 3: a photo stretched to a square and average-pooled; pan-and-scan adds crops after it."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.geometry import Box, Size, View, cover, whole
from vlm_lens.adapters.tokens import Patches

CROP_SETTINGS = ("min_crop_size", "max_num_crops", "min_ratio_to_activate")


class Gemma3(Adapter):
    model_types = ("gemma3",)
    untiled: ClassVar = {"do_pan_and_scan": False}

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        pixels = inputs["pixel_values"].shape[-1]
        patch = self.config.vision_config.patch_size
        views = []
        for image, size in enumerate(sizes):
            crops = self._crops(size) if self.setting("do_pan_and_scan") else []
            views.append(View(whole(size), size, image, overview=bool(crops)))
            views += [View(crop, size, image, tile) for tile, crop in enumerate(crops, 1)]
        pooled = pixels // patch // int(self.config.mm_tokens_per_image**0.5)
        cells = cover(views, pixels, patch * pooled)
        return {"tower": cover(views, pixels, patch), "projector": cells, "visual": cells}

    def _crops(self, size: Size) -> list[Box]:
        """Lets the processor cut pictures of x and of y, so that its rule isn't written twice."""
        images = self.processor.image_processor
        settings = [self.setting(f"pan_and_scan_{name}") for name in CROP_SETTINGS]
        planes = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="xy")
        xs, ys = (images.pan_and_scan_batched(plane, *settings) for plane in planes)
        return [
            (int(x[0, 0]), int(y[0, 0]), int(x[0, -1]) + 1, int(y[-1, 0]) + 1)
            for x, y in zip(xs, ys, strict=True)
        ]
