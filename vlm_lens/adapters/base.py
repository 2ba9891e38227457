"""An adapter says where things are in a model family: its sites, token roles and geometry."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Int
from PIL import Image
from torch import Tensor

from vlm_lens.adapters import prompts
from vlm_lens.adapters.batch import Batch, Prepared, pad_and_join
from vlm_lens.adapters.blocks import LLAMA, SIGLIP, Block
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Sites
from vlm_lens.adapters.tokens import IMAGE, Patches, Tokens
from vlm_lens.data.photos import load_photo, pixel_hash
from vlm_lens.data.samples import Sample
from vlm_lens.errors import InputError

Size = tuple[int, int]


class Adapter:
    """Subclasses give module paths and `geometry`. Adapters read the config and processor, never weights."""

    model_types: ClassVar[tuple[str, ...]] = ()
    paradigm = "in-ct"  # or "lw-at", "lw-gc", "hybrid"

    tower_layers = "model.vision_tower.encoder.layers"
    tower_block: Block = SIGLIP
    projector = "model.multi_modal_projector"
    language_model = "model.language_model"
    language_block: Block = LLAMA
    head = "lm_head"

    # Processor settings that give one untiled view of a photo.
    untiled: ClassVar[dict[str, Any]] = {}
    # Inputs whose second axis is the sequence. The others are padded at their ends.
    sequence_inputs: ClassVar[tuple[str, ...]] = (
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "mm_token_type_ids",
    )

    def __init__(self, config: Any, processor: Any, processor_kwargs: dict[str, Any] | None = None) -> None:
        self.config, self.processor = config, processor
        self.text_config = config.get_text_config()
        self.processor_kwargs = dict(processor_kwargs or {})

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        """One sample's tokens in each space ("tower", "projector", "visual"), in that space's order.

        `sizes` are the photos' widths and heights, and `inputs` is the processor's output for them.
        """
        raise NotImplementedError

    # Sites

    @cached_property
    def sites(self) -> Sites:
        return Sites([*self.tower_sites(), *self.projector_sites(), *self.language_sites()])

    def tower_sites(self) -> Iterable[Site]:
        vision = self.config.vision_config
        d_head = vision.hidden_size // vision.num_attention_heads
        for i in range(vision.num_hidden_layers):
            name, path = f"vision_encoder.encoder_layers.{i}", f"{self.tower_layers}.{i}"
            yield from self.tower_block.sites(name, path, i, "tower", vision.hidden_size, d_head)

    def projector_sites(self) -> Iterable[Site]:
        yield Site("vision_projector.hook_out", self.projector, "output", "projector", self.d_model)

    def language_sites(self) -> Iterable[Site]:
        for i in range(self.n_layers):
            yield from self.block_sites(i, f"{self.language_model}.layers.{i}")

    def block_sites(self, i: int, path: str) -> Iterable[Site]:
        yield from self.language_block.sites(f"blocks.{i}", path, i, "sequence", self.d_model, self.d_head)
        if self.in_context:
            yield Site(
                f"blocks.{i}.hook_visual", path, "output", "visual", self.d_model, i, gather="sequence"
            )

    @property
    def in_context(self) -> bool:
        return self.paradigm in ("in-ct", "hybrid")

    @property
    def n_layers(self) -> int:
        return int(self.text_config.num_hidden_layers)

    @property
    def d_model(self) -> int:
        return int(self.text_config.hidden_size)

    @property
    def d_head(self) -> int:
        text = self.text_config
        return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)

    @property
    def final_site(self) -> Site:
        """The last block's output: what the final norm and the head read."""
        return self.sites[f"blocks.{self.n_layers - 1}.hook_resid_post"]

    @property
    def final_norm(self) -> str:
        return f"{self.language_model}.norm"

    @property
    def softcap(self) -> float | None:
        """The cap that the model applies to its logits, which its text config doesn't always tell."""
        return None

    # Prompts

    @property
    def placeholder(self) -> str:
        """What stands for one image in the text that the processor gets."""
        return str(self.processor.image_token)

    def template(self, messages: prompts.Messages, open_reply: bool) -> str:
        if self.processor.chat_template:
            options = {"tokenize": False, "add_generation_prompt": open_reply}
            return str(self.processor.apply_chat_template(messages, **options))
        return "\n".join("".join(p.get("text", self.placeholder) for p in m["content"]) for m in messages)

    def encode(self, text: str, photos: list[Image.Image]) -> dict[str, Any]:
        bos = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        options |= self.processor_kwargs
        images = [photos] if photos else None
        return dict(self.processor(text=[text], images=images, return_tensors="pt", **options))

    def visual_positions(self, ids: Int[Tensor, " pos"]) -> Bool[Tensor, " pos"]:
        """Where visual tokens stand in the sequence."""
        return (ids == self.config.image_token_id) & self.in_context  # type: ignore[no-any-return]

    def prepare(self, sample: Sample) -> Prepared:
        messages, sources = prompts.conversation(sample, self.placeholder)
        photos = [load_photo(source) for source in sources]
        text, spans = prompts.render(messages, self.template)
        inputs = self.encode(text, photos)
        ids, sizes = inputs["input_ids"][0], [photo.size for photo in photos]
        if not len(ids):
            raise InputError("The sample has no photo and an empty prompt. Give it one or the other.")
        patches = self.geometry(sizes, inputs) if photos else {"visual": Patches(0)}
        visual = self.visual_positions(ids)
        patches["sequence"] = self._along_sequence(patches["visual"], visual)
        roles = prompts.token_roles(
            self.processor.tokenizer, text, spans, ids, _in_image(patches["sequence"])
        )
        roles[visual] = IMAGE
        digest = hashlib.sha256("".join([*map(pixel_hash, photos), text]).encode()).hexdigest()
        name = sample.id if sample.id is not None else _name(sources, digest)
        tokens = Tokens(
            name, int(digest[:15], 16), ids, roles, patches, sizes, dict(sample.metadata), sample.labels
        )
        return Prepared(inputs, tokens, photos, text)

    def _along_sequence(self, patches: Patches, visual: Bool[Tensor, " pos"]) -> Patches:
        if self.in_context and int(visual.sum()) != len(patches):
            raise InputError(
                f"The prompt holds {int(visual.sum())} image tokens, but its images make {len(patches)}. "
                "Remove the model's special image tokens from the text, and use the model's own processor."
            )
        return Patches.join([Patches(1), patches])[visual.cumsum(0) * visual]

    # Batches

    def batch_key(self, item: Prepared) -> Hashable:
        """Samples share a batch only if their keys are equal: for models that padding would change."""
        return None

    def collate(self, items: list[Prepared]) -> Batch:
        """Samples are processed singly and joined here, so no sample's inputs depend on its batch."""
        if len({self.batch_key(item) for item in items}) > 1:
            raise InputError(
                "Padding these samples into one batch would change this model's output, because they differ "
                "in their images. Prepare them apart; `model.probe` does so by itself."
            )
        names = dict.fromkeys(name for item in items for name in item.inputs)
        return Batch({name: self._join(name, items) for name in names}, items, self.sites)

    def _join(self, name: str, items: list[Prepared]) -> Tensor:
        if name not in self.sequence_inputs:
            return pad_and_join([item.inputs[name] for item in items if name in item.inputs])
        rows = [item.inputs.get(name, torch.zeros_like(item.inputs["input_ids"])) for item in items]
        pad_id = self.processor.tokenizer.pad_token_id or 0
        return pad_and_join(rows, left=True, value=pad_id if name == "input_ids" else 0)


def _in_image(sequence: Patches) -> Bool[Tensor, " pos"]:
    """Each image's tokens and what the processor wrote between them."""
    inside = torch.zeros(len(sequence), dtype=torch.bool)
    for image in sequence.image[sequence.image >= 0].unique():
        positions = (sequence.image == image).nonzero()
        inside[int(positions[0]) : int(positions[-1]) + 1] = True
    return inside


def _name(sources: list[Any], digest: str) -> str:
    """Never the place in the data set, so that order and sharding change nothing."""
    if sources and all(isinstance(source, str | os.PathLike) for source in sources):
        return "+".join(map(os.fspath, sources))
    return f"sample-{digest[:8]}"
