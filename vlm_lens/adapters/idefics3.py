"""Idefics3, SmolVLM and SmolVLM2: stretched tiles then a thumbnail, each pixel-shuffled into coarser cells."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.geometry import Size, View, cover, frames, tiles_then_thumbnail
from vlm_lens.adapters.tokens import Patches
from vlm_lens.errors import InputError


class Idefics3(Adapter):
    model_types = ("idefics3",)
    tower_layers = "model.vision_model.encoder.layers"
    projector = "model.connector"
    language_model = "model.text_model"
    untiled: ClassVar = {"do_image_splitting": False}

    def encode(self, text: str, photos: list[Any]) -> dict[str, Any]:
        inputs = super().encode(text, photos)
        if "pixel_attention_mask" in inputs:  # as int64 it takes 2 MB a tile, and the model copies it
            inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"].bool()
        return inputs

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        tilings = self._tilings(inputs)
        if len(tilings) != len(sizes):
            raise InputError("The prompt holds the model's own <global-img> token. Write <image> instead.")
        views = [tiles_then_thumbnail(i, size, *tilings[i]) for i, size in enumerate(sizes)]
        return self._spaces([view for image in views for view in image], inputs)

    def _spaces(self, views: list[View], inputs: dict[str, Any]) -> dict[str, Patches]:
        pixels = inputs["pixel_values"].shape[-1]
        patch = self.config.vision_config.patch_size
        cells = cover(views, pixels, patch * self.config.scale_factor)
        return {"tower": cover(views, pixels, patch), "projector": cells, "visual": cells}

    def _tilings(self, inputs: dict[str, Any]) -> list[tuple[int, int]]:
        """Rows and columns of each image, from the labels that the processor wrote before its tiles."""
        text = self.processor.tokenizer.decode(inputs["input_ids"][0])
        labels = [re.findall(r"<row_(\d+)_col_(\d+)>", part) for part in text.split("<global-img>")[:-1]]
        return [(int(found[-1][0]), int(found[-1][1])) if found else (0, 0) for found in labels]


class SmolVLM2(Idefics3):
    model_types = ("smolvlm",)

    def video_geometry(
        self, sizes: list[Size], counts: list[int], inputs: dict[str, Any]
    ) -> dict[str, Patches]:
        return self._spaces(frames(sizes, counts), inputs)
