"""PaliGemma 1 and 2: a stretched photo, then a prompt that attends both ways and a causal answer. No chat."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.geometry import Size, View, cover, framed
from vlm_lens.adapters.messages import Messages
from vlm_lens.adapters.tokens import ANSWER, Patches
from vlm_lens.errors import InputError

NEWLINE = "\n"


class PaliGemma(Adapter):
    model_types = ("paligemma",)
    first_position = 1
    prompt_both_ways = True
    reply_fill: ClassVar = {**Adapter.reply_fill, "token_type_ids": 1}

    @property
    def softcap(self) -> float | None:
        return getattr(self.text_config, "final_logit_softcapping", None)

    def geometry(self, sizes: list[Size], inputs: dict[str, Any]) -> dict[str, Patches]:
        views = [View(framed(size, self.setting), size, image) for image, size in enumerate(sizes)]
        patches = cover(views, inputs["pixel_values"].shape[-1], self.config.vision_config.patch_size)
        return dict.fromkeys(("tower", "projector", "visual"), patches)

    def template(self, messages: Messages, open_reply: bool) -> str:
        if [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
            raise InputError("PaliGemma holds no conversations. Give it one prompt, and at most one answer.")
        images, last, words = self.plain_text(messages[0]).rpartition(self.placeholder)
        answer = "".join(map(self.plain_text, messages[1:]))
        bos = self.processor.tokenizer.bos_token
        if bos in words:  # the prompt came in this format already
            return f"{images}{last}{words.removesuffix(NEWLINE)}{NEWLINE}{answer}"
        return f"{images}{last}{bos}{words}{NEWLINE}{answer}"

    def encode(self, text: str, photos: list[Image.Image]) -> dict[str, Any]:
        """In parts, since the processor would end a forced answer and refuse a prompt with no photo."""
        text = text.replace(self.placeholder, self.placeholder * self.processor.image_seq_length)
        inputs = dict(self.processor.tokenizer([text], add_special_tokens=False, return_tensors="pt"))
        if photos:
            inputs |= self.processor.image_processor(photos, return_tensors="pt", **self.processor_kwargs)
        return inputs

    def role_inputs(self, roles: Int[Tensor, " pos"]) -> dict[str, Tensor]:
        # As part of the prefix, the answer would be visible to the tokens that predict it.
        return {"token_type_ids": (torch.cumsum(roles == ANSWER, 0) > 0).long()[None]}
