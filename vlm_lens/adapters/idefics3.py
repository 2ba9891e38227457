"""Idefics3 and SmolVLM: stretched tiles then a thumbnail, each pixel-shuffled into coarser cells."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from vlm_lens.adapters.base import Adapter, Size
from vlm_lens.adapters.geometry import grid, shrink, split, whole
from vlm_lens.adapters.tokens import Patches
from vlm_lens.errors import InputError


class Idefics3(Adapter):
    model_types = ("idefics3",)
    tower_layers = "model.vision_model.encoder.layers"
    projector = "model.connector"
    language_model = "model.text_model"
    untiled: ClassVar = {"do_image_splitting": False}

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        pixels, patch = inputs["pixel_values"].shape[-1], self.config.vision_config.patch_size
        side = pixels // patch
        tilings = self._tilings(inputs)
        if len(tilings) != len(sizes):
            raise InputError("The prompt holds the model's own <global-img> token. Write <image> instead.")

        def views(side: int) -> Patches:
            grids = []
            for image, (size, (rows, columns)) in enumerate(zip(sizes, tilings, strict=True)):
                tiles = split(whole(size), rows, columns) if rows else []
                for tile, region in enumerate([*tiles, whole(size)]):
                    seen, overview = shrink(region, 1 - pixels % patch / pixels), 0 < len(tiles) == tile
                    grids.append(grid(side, side, seen, size, image=image, tile=tile, overview=overview))
            return Patches.join(grids)

        cells = views(side // self.config.scale_factor)
        return {"tower": views(side), "projector": cells, "visual": cells}

    def _tilings(self, inputs: dict[str, Any]) -> list[tuple[int, int]]:
        """Rows and columns of each image, from the labels that the processor wrote before its tiles."""
        text = self.processor.tokenizer.decode(inputs["input_ids"][0])
        labels = [re.findall(r"<row_(\d+)_col_(\d+)>", part) for part in text.split("<global-img>")[:-1]]
        return [(int(found[-1][0]), int(found[-1][1])) if found else (0, 0) for found in labels]
