"""Idefics 1: a stretched photo, resampled to latents that a gated layer reads before every n-th block."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Prepared
from vlm_lens.adapters.blocks import LLAMA, Block
from vlm_lens.adapters.geometry import Size, View, cover, whole
from vlm_lens.adapters.messages import Messages
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Patches

CROSS: Block = replace(LLAMA, attn="cross_attn", attn_out=None, mlp_out=None, rotary=False, keys="visual")
AROUND = "<fake_token_around_image>"
END = "<end_of_utterance>"


class Idefics(Adapter):
    model_types = ("idefics",)
    paradigm = "lw-gc"
    tower_layers = "model.vision_model.encoder.layers"
    projector = "model.perceiver_resampler"
    language_model = "model"
    language_block = LLAMA
    first_position = None
    placeholder = "<image>"
    sequence_inputs: ClassVar = (*Adapter.sequence_inputs, "image_attention_mask")

    def __init__(self, config: Any, processor: Any, processor_kwargs: dict[str, Any] | None = None) -> None:
        super().__init__(config, processor, processor_kwargs)
        self.placeless = ("projector", "visual") if config.use_resampler else ()

    def projector_sites(self) -> Iterable[Site]:
        if self.config.use_resampler:
            width = self.config.vision_config.embed_dim
            yield Site("vision_projector.hook_out", self.projector, "output", "projector", width)

    def block_sites(self, i: int, path: str) -> Iterable[Site]:
        """The gated layer before block i has that block's names with `cross_` in them."""
        number, between = divmod(i, self.config.cross_layer_interval)
        if not between:
            gated = f"model.gated_cross_attn_layers.{number}"
            first, *rest = CROSS.sites(f"blocks.{i}", gated, i, "sequence", self.d_model, self.d_head)
            for site in (first, *rest):
                site.name = crossed(site.name)
                site.repeats = site.space == "visual"
                site.since, site.ungated = (name and crossed(name) for name in (site.since, site.ungated))
            where = (f"{gated}.cross_attn", "input", "visual", self.config.vision_config.embed_dim, i)
            options: dict[str, Any] = {"argument": "key_value_states", "gather": "visual", "repeats": True}
            yield from [first, Site(f"blocks.{i}.hook_visual", *where, **options), *rest]
        yield from super().block_sites(i, path)

    def batch_key(self, item: Prepared) -> Hashable:
        # Text before the first image spreads its cross-attention over every key, even a padding image's.
        return max(len(item.photos), 1)

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        views = [View(whole(size), size, image) for image, size in enumerate(sizes)]
        tower = cover(
            views, self.config.vision_config.image_size, self.config.vision_config.patch_size, cls=1
        )
        if not self.config.use_resampler:
            return {"tower": tower, "visual": tower}
        count = self.config.perceiver_config.resampler_n_latents
        latents = Patches.join([Patches(count, image=view.image) for view in views])
        return {"tower": tower, "projector": latents, "visual": latents}

    def text_geometry(self) -> dict[str, Patches]:
        """The model needs a blank image, which no token may attend to."""
        return {space: Patches(len(p), used=False) for space, p in self.geometry([(1, 1)], {}).items()}

    def template(self, messages: Messages, open_reply: bool) -> str:
        """The instruct checkpoints' dialogue, or plain text for the base ones, which lack its end token."""
        turns = [self.plain_text(message) for message in messages]
        if END in self.processor.tokenizer.added_tokens_encoder:
            speakers = {"system": "", "user": "User: ", "assistant": "Assistant: "}
            turns = [speakers[m["role"]] + turn + END for m, turn in zip(messages, turns, strict=True)]
            turns += ["Assistant:"] * open_reply
        return self.completed("\n".join(turns))

    def completed(self, text: str) -> str:
        bos = self._bos
        text = text.removeprefix(bos).replace(AROUND, "")
        return bos + re.sub(" *<image> *", f"{AROUND}<image>{AROUND}", text).replace(AROUND * 2, AROUND)

    @property
    def marks(self) -> dict[str, str]:
        return {"<image>": "image", f"{AROUND}<image>{AROUND}": "image"}

    def encode(self, text: str, photos: list[Image.Image]) -> dict[str, Any]:
        """In parts, since the processor would fetch any piece of a prompt that looks like a URL."""
        from transformers.models.idefics import processing_idefics as theirs

        tokenizer = self.processor.tokenizer
        blank = torch.zeros(1, *self.processor.default_image_dims)
        inputs = tokenizer([text], add_special_tokens=False, return_tensors="pt")
        images = self.processor.image_processor
        pixels = images(photos, return_tensors="pt", **self.processor_kwargs) if photos else blank
        latest = theirs.image_attention_mask_for_packed_input_ids_pt(inputs["input_ids"], tokenizer)[0]
        mask = theirs.incremental_to_binary_attention_mask(latest, "pt", len(pixels))
        words = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        return {**words, "pixel_values": pixels[None], "image_attention_mask": mask}


def crossed(name: str) -> str:
    """blocks.0.hook_attn_out becomes blocks.0.hook_cross_attn_out, and .attn.hook_z .cross_attn.hook_z."""
    return re.sub(r"^(blocks\.\d+\.(?:hook_)?)", r"\1cross_", name)
