"""An adapter says where things are in a model family: its sites, token roles and geometry."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Int
from PIL import Image
from torch import Tensor

from vlm_lens import limits
from vlm_lens.adapters import prompts
from vlm_lens.adapters.batch import Batch, Prepared, pad_and_join
from vlm_lens.adapters.blocks import SIGLIP, Block, language_block
from vlm_lens.adapters.geometry import Size
from vlm_lens.adapters.inside import Inside
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Sites
from vlm_lens.adapters.tokens import IMAGE, Patches, Tokens
from vlm_lens.data.photos import load_photo, pixel_hash
from vlm_lens.data.samples import Sample, file_names
from vlm_lens.data.video import Clip, Video
from vlm_lens.errors import InputError, UnsupportedModelError


class Adapter:
    """Subclasses give module paths and `geometry`. Adapters read the config and processor, never weights."""

    model_types: ClassVar[tuple[str, ...]] = ()
    paradigm = "in-ct"  # or "lw-at", "lw-gc", "hybrid"

    tower_layers = "model.vision_tower.encoder.layers"
    tower_block: Block = SIGLIP
    projector = "model.multi_modal_projector"
    language_model = "model.language_model"
    head = "lm_head"

    # Spaces whose tokens have no place in the photo, such as a perceiver's latents.
    placeless: tuple[str, ...] = ()
    # Whether visual tokens attend to the prompt that follows them.
    prompt_both_ways: ClassVar[bool] = False
    # Where a padded batch's positions start, or None if the model finds them from its attention mask.
    first_position: ClassVar[int | None] = 0
    # Processor settings that give one untiled view of a photo.
    untiled: ClassVar[dict[str, Any]] = {}
    # Inputs whose second axis is the sequence. The others are padded at their ends.
    sequence_inputs: ClassVar[tuple[str, ...]] = (
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "mm_token_type_ids",
    )
    # For remote runs: what those inputs hold at a generated token, where it isn't their last value again.
    reply_fill: ClassVar[dict[str, int]] = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}
    inside = Inside()

    def __init__(self, config: Any, processor: Any, processor_kwargs: dict[str, Any] | None = None) -> None:
        self.config, self.processor = config, processor
        self.text_config = config.get_text_config()
        self.processor_kwargs = dict(processor_kwargs or {})
        self.template_kwargs: dict[str, Any] = {}  # variables of the chat template

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        """One sample's tokens in each space ("tower", "projector", "visual"), in that space's order.

        `sizes` are the photos' widths and heights, and `inputs` is the processor's output for them.
        """
        raise NotImplementedError

    def video_geometry(
        self, sizes: list[Size], counts: list[int], inputs: dict[str, Any]
    ) -> dict[str, Patches]:
        """The same for videos of `counts` frames, in families that take them."""
        raise NotImplementedError

    @property
    def takes_video(self) -> bool:
        return type(self).video_geometry is not Adapter.video_geometry

    def text_geometry(self) -> dict[str, Patches]:
        """The same for a prompt with no picture."""
        return {"visual": Patches(0)}

    def setting(self, name: str) -> Any:
        """The value that the image processor will use, or None."""
        given = {**getattr(self.processor, "images_kwargs", {}), **self.processor_kwargs}
        return given.get(name, getattr(self.processor.image_processor, name, None))

    # Sites

    @cached_property
    def language_block(self) -> Block:
        return language_block(self.text_config.model_type)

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
        widths = (self.d_model, self.d_head, self.d_mlp)
        yield from self.language_block.sites(f"blocks.{i}", path, i, "sequence", *widths)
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
    def d_mlp(self) -> int | None:
        return getattr(self.text_config, "intermediate_size", None)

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

    def apply_output_logits_transform(self, logits: Tensor) -> Tensor:
        """How TransformerLens's logit lens asks for the soft cap."""
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    # Prompts

    @property
    def placeholder(self) -> str:
        """What stands for one image in the text that the processor gets."""
        return str(self.processor.image_token)

    @property
    def marks(self) -> dict[str, str]:
        """What users may write for a picture, and its kind. Without a chat template the first is written."""
        marks = {self.placeholder: "image", "<image>": "image"}
        return marks | ({self.processor.video_token: "video", "<video>": "video"} if self.takes_video else {})

    @property
    def chat_template(self) -> Any:
        """The processor's, or else the tokenizer's, where trainers often leave it. A base model has none."""
        return self.processor.chat_template or self.processor.tokenizer.chat_template

    def set_template_kwargs(self, variables: Mapping[str, Any]) -> None:
        """Gives the chat template these variables, such as `enable_thinking`, which it must read."""
        for name in variables:
            if not re.search(rf"\b{re.escape(name)}\b", str(self.chat_template or "")):
                raise InputError(f"This model's chat template has no setting {name!r}. Leave it out.")
        self.template_kwargs = dict(variables)

    def template(self, messages: prompts.Messages, open_reply: bool) -> str:
        if self.chat_template:
            options = {**self.template_kwargs, "tokenize": False, "add_generation_prompt": open_reply}
            if not self.processor.chat_template:
                options["chat_template"] = self.processor.tokenizer.get_chat_template()
            return str(self.processor.apply_chat_template(messages, **options))
        return "\n".join(map(self.plain_text, messages))

    def plain_text(self, message: dict[str, Any]) -> str:
        return prompts.inline(message, self.marks)

    def encode(self, text: str, photos: list[Image.Image]) -> dict[str, Any]:
        return self._process(text, images=[photos] if photos else None)

    def encode_videos(self, text: str, clips: list[Clip]) -> dict[str, Any]:
        timing = {"video_metadata": [clip.metadata for clip in clips], "do_sample_frames": False}
        return self._process(text, videos=[clip.frames for clip in clips], **timing)

    def _process(self, text: str, **media: Any) -> dict[str, Any]:
        bos = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        return dict(
            self.processor(text=[text], return_tensors="pt", **options | self.processor_kwargs | media)
        )

    def role_inputs(self, roles: Int[Tensor, " pos"]) -> dict[str, Tensor]:
        """Any of the model's inputs that depend on who wrote each token."""
        return {}

    def visual_positions(self, ids: Int[Tensor, " pos"]) -> Bool[Tensor, " pos"]:
        """Where visual tokens stand in the sequence."""
        if not self.in_context:
            return torch.zeros_like(ids, dtype=torch.bool)
        video = getattr(self.config, "video_token_id", None)
        return torch.isin(ids, torch.tensor([self.config.image_token_id, -1 if video is None else video]))

    def check_prompt(self, sample: Sample) -> None:
        """Refuse a malformed or oversized conversation, without reading its photos."""
        prompts.conversation(sample, self.marks)

    def prepare(self, sample: Sample) -> Prepared:
        messages, sources = prompts.conversation(sample, self.marks)
        clips = self._clips([source for source in sources if isinstance(source, Video)])
        photos = [clip.frames[0] for clip in clips] or [load_photo(source) for source in sources]
        text, spans = prompts.render(messages, self.template, self.marks)
        try:
            inputs = self.encode_videos(text, clips) if clips else self.encode(text, photos)
        except ValueError as error:
            raise InputError(
                f"The model's processor refuses {file_names(sources) or 'a sample'}: {error}"
            ) from error
        ids, sizes = inputs["input_ids"][0], [photo.size for photo in photos]
        if not len(ids):
            raise InputError("The sample has no photo and an empty prompt. Give it one or the other.")
        self._check_length(len(ids), sample.id or file_names(sources) or "A sample")
        if clips:
            patches = self.video_geometry(sizes, [len(clip.frames) for clip in clips], inputs)
        else:
            patches = self.geometry(sizes, inputs) if photos else self.text_geometry()
        visual = self.visual_positions(ids)
        patches["sequence"] = self._along_sequence(patches["visual"], visual)
        mark, aligned = self.processor.video_token if clips else self.placeholder, text
        if (mark, self.placeholder) == (
            "<video>",
            "<image>",
        ):  # it may be no token, and merge with its neighbours
            mark, aligned = self.placeholder, text.replace(mark, self.placeholder)
        tokenizer, pictures = self.processor.tokenizer, _pictures(patches["sequence"])
        roles = prompts.token_roles(tokenizer, aligned, spans, ids, mark, pictures)
        roles[visual] = IMAGE
        shown = [frame for clip in clips for frame in clip.frames] or photos
        hashes = list(map(pixel_hash, shown))
        digest = hashlib.sha256("".join([*hashes, text]).encode()).hexdigest()
        name = sample.id if sample.id is not None else file_names(sources) or f"sample-{digest[:8]}"
        tokens = Tokens(
            name, int(digest[:15], 16), ids, roles, patches, sizes, dict(sample.metadata), sample.labels
        )
        tokens.photo_hashes = tuple(hashes)
        return Prepared(inputs | self.role_inputs(roles), tokens, photos, text, clips)

    def _check_length(self, length: int, name: str) -> None:
        limits.check("prompt_tokens", length, name)
        # Only a note: rotary positions run on, and in some models many visual tokens share one.
        if length > (trained := getattr(self.text_config, "max_position_embeddings", None) or length):
            warnings.warn(
                f"A sample is longer than the {trained:,} positions that this model was made for, so its "
                "results may mean little. Use a shorter prompt, or fewer photos, tiles or frames.",
                stacklevel=2,
            )

    def _clips(self, videos: list[Video]) -> list[Clip]:
        if videos and not self.takes_video:
            raise UnsupportedModelError(
                f"Models of type {self.config.model_type!r} take no video. Give its frames as photos: "
                "vl.Video(path).read().frames."
            )
        clips = [video.read() for video in videos]
        if len(counts := {len(clip.frames) for clip in clips}) > 1:  # most processors pad or fail
            raise InputError(
                f"Videos in one prompt need equally many frames. Use vl.Video(frames={min(counts)})."
            )
        return clips

    def _along_sequence(self, patches: Patches, visual: Bool[Tensor, " pos"]) -> Patches:
        if self.in_context and int(visual.sum()) != len(patches):
            raise InputError(
                f"The prompt holds {int(visual.sum())} image tokens, but its images make {len(patches)}. "
                "Remove the model's special image tokens from the text, and use the model's own processor."
            )
        return Patches.join([Patches(1), patches])[visual.cumsum(0) * visual]

    # Batches

    def batch_key(self, item: Prepared) -> Hashable:
        """Samples share a batch only if their keys are equal: for models that padding would change.

        Videos go through the tower in a call of their own, in which a padding frame would count as a real one.
        """
        return len(item.videos[0].frames) if item.videos else None

    def collate(self, items: list[Prepared]) -> Batch:
        """Samples are processed singly and joined here, so no sample's inputs depend on its batch."""
        if len({self.batch_key(item) for item in items}) > 1:
            raise InputError(
                "Padding these samples into one batch would change this model's output, because they differ "
                "in their images or frames. Prepare them apart; `model.probe` does so by itself."
            )
        names = dict.fromkeys(name for item in items for name in item.inputs)
        inputs = {name: self._join(name, items) for name in names}
        if self.first_position is not None and len({len(item.tokens) for item in items}) > 1:
            # Otherwise padding would shift the positions, and with them the rotated queries and keys.
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(-1) - 1).clamp(
                min=0
            ) + self.first_position
        return Batch(inputs, items, self.sites)

    def _join(self, name: str, items: list[Prepared]) -> Tensor:
        if name not in self.sequence_inputs:
            return pad_and_join([item.inputs[name] for item in items if name in item.inputs])
        rows = [item.inputs.get(name, torch.zeros_like(item.inputs["input_ids"])) for item in items]
        pad_id = self.processor.tokenizer.pad_token_id or 0
        return pad_and_join(rows, left=True, value=pad_id if name == "input_ids" else 0)


def _pictures(sequence: Patches) -> list[tuple[int, int]]:
    """Where each image's or video's tokens start and end, with what the processor wrote between them."""
    found = [(sequence.image == image).nonzero() for image in sequence.image[sequence.image >= 0].unique()]
    return [(int(positions[0]), int(positions[-1]) + 1) for positions in found]
