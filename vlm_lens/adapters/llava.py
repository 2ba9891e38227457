"""LLaVA: a centre crop, or a photo padded to a square, read from one or more layers of a CLIP or SigLIP tower."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.geometry import Size, View, cover, framed, squared
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Patches
from vlm_lens.errors import UnsupportedModelError

CLS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(Adapter):
    model_types: ClassVar[tuple[str, ...]] = ("llava",)

    def tower_sites(self) -> Iterable[Site]:
        vision = self.config.vision_config
        if vision.model_type not in CLS_TOKENS:
            raise UnsupportedModelError(
                f"This checkpoint's tower is of type {vision.model_type!r}, but only CLIP and SigLIP are "
                "described. Write an adapter for it and add it with vl.register_adapter."
            )
        return read_up_to(super().tower_sites(), self.config)

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        pads = self.setting("do_pad") and hasattr(self.processor.image_processor, "pad_to_square")
        regions = [framed(size, self.setting, squared(size) if pads else None) for size in sizes]
        spaces = self.encoded([View(region, sizes[i], i) for i, region in enumerate(regions)])
        return {**spaces, "visual": spaces["projector"]}

    def encoded(self, views: list[View]) -> dict[str, Patches]:
        """The tower's and the projector's tokens. The default strategy drops the first, even if it is no CLS."""
        vision = self.config.vision_config
        first = self.config.vision_feature_select_strategy == "default"
        tiles = [
            cover([v], vision.image_size, vision.patch_size, CLS_TOKENS[vision.model_type]) for v in views
        ]
        return {
            "tower": Patches.join(tiles),
            "projector": Patches.join([tile[int(first) :] for tile in tiles]),
        }


def read_up_to(sites: Iterable[Site], config: Any) -> Iterable[Site]:
    """Tower layers after the last feature layer run but feed nothing, so an edit there is refused."""
    chosen = config.vision_feature_layer
    depth = config.vision_config.num_hidden_layers
    live = max(layer % (depth + 1) for layer in ([chosen] if isinstance(chosen, int) else chosen))
    for site in sites:
        site.writable &= (site.layer or 0) < live
        yield site
