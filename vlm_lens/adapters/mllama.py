"""Mllama (Llama 3.2 Vision): padded tiles, read by gated cross-attention blocks among the others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Prepared
from vlm_lens.adapters.blocks import LLAMA, UNGATED
from vlm_lens.adapters.geometry import Size, View, cover, split
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Patches

LOCAL = UNGATED
GATED = replace(LOCAL, attn_out=None, mlp_out=None)
CROSS = replace(LLAMA, attn="cross_attn", attn_out=None, mlp_out=None, rotary=False, keys="visual")


class Mllama(Adapter):
    model_types = ("mllama",)
    paradigm = "lw-gc"
    language_block = LLAMA
    sequence_inputs: ClassVar = (*Adapter.sequence_inputs, "cross_attention_mask")

    def tower_sites(self) -> Iterable[Site]:
        """The local layers, and the gated global ones numbered after them."""
        vision = self.config.vision_config
        layers = [(LOCAL, f"transformer.layers.{i}") for i in range(vision.num_hidden_layers)]
        layers += [(GATED, f"global_transformer.layers.{i}") for i in range(vision.num_global_layers)]
        widths = (vision.hidden_size, vision.hidden_size // vision.attention_heads, vision.intermediate_size)
        for i, (block, path) in enumerate(layers):
            name = f"vision_encoder.encoder_layers.{i}"
            yield from block.sites(name, f"model.vision_model.{path}", i, "tower", *widths)

    def projector_sites(self) -> Iterable[Site]:
        for site in super().projector_sites():
            site.leading = ("batch", "image", "tile")
            yield site

    def block_sites(self, i: int, path: str) -> Iterable[Site]:
        if i not in self.text_config.cross_attention_layers:
            return super().block_sites(i, path)
        first, *rest = CROSS.sites(f"blocks.{i}", path, i, "sequence", self.d_model, self.d_head, self.d_mlp)
        options: dict[str, Any] = {"argument": "cross_attention_states", "gather": "visual"}
        return [
            first,
            Site(f"blocks.{i}.hook_visual", path, "input", "visual", self.d_model, i, **options),
            *rest,
        ]

    def batch_key(self, item: Prepared) -> Hashable:
        # Text before the first image attends to every key, even those of an image that is only padding.
        return len(item.photos)

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        tower = []
        visual = []
        for image, size in enumerate(sizes):
            for tile in self._tiles(image, size, int(inputs["aspect_ratio_ids"][0, image])):
                visual.append(tile)
                tower += [tile, Patches(-len(tile) % 8, image=image, used=False)]
        keys = Patches.join(visual)
        return {"tower": Patches.join(tower), "projector": keys, "visual": keys}

    def _tiles(self, image: int, size: Size, ratio_id: int) -> list[Patches]:
        """Each tile's CLS token and patches, then the unused tiles."""
        from transformers.models.mllama.image_processing_mllama import get_image_size_fit_to_canvas

        vision = self.config.vision_config
        pixels = vision.image_size
        rows, columns = vision.supported_aspect_ratios[ratio_id - 1]
        height, width = get_image_size_fit_to_canvas(
            size[1], size[0], rows * pixels, columns * pixels, pixels
        )
        canvas = (0, 0, columns * pixels * size[0] / width, rows * pixels * size[1] / height)
        views = [View(region, size, image, tile) for tile, region in enumerate(split(canvas, rows, columns))]
        tiles = [cover([view], pixels, vision.patch_size, cls=1) for view in views]
        return tiles + [Patches(len(tiles[0]), image=image, used=False)] * (vision.max_num_tiles - len(tiles))
