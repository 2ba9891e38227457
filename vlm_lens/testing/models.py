"""Each family as a tiny random model with its real processor, built offline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from vlm_lens.errors import UnsupportedModelError
from vlm_lens.testing.parts import TILE, byte_tokenizer, chat_template, text_config, vision_config


def _gemma3() -> tuple[Any, Any]:
    tokenizer = byte_tokenizer({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"})
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
    config = hf.Gemma3Config(
        text_config=text_config(tokenizer, head_dim=8, query_pre_attn_scalar=11, **layers),
        vision_config=vision_config(vision_use_head=False),
        mm_tokens_per_image=16,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    images = hf.Gemma3ImageProcessor(size=TILE)
    return config, hf.Gemma3Processor(images, tokenizer, chat_template("<boi>"), image_seq_length=16)


def _idefics3() -> tuple[Any, Any]:
    labels = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(
        unnamed=["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels]
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(
        images, tokenizer, image_seq_len=16, chat_template=chat_template("<image>")
    )
    config = hf.Idefics3Config(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=vision_config(),
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    return config, processor


def _mllama() -> tuple[Any, Any]:
    tokenizer = byte_tokenizer({"image_token": "<|image|>"})
    rope = {"rope_type": "default", "rope_theta": 1e4}
    tower = {"num_global_layers": 1, "intermediate_layers_indices": [0, 1], "vision_output_dim": 72}
    config = hf.MllamaConfig(
        text_config=text_config(tokenizer, cross_attention_layers=[1, 3], rope_parameters=rope),
        vision_config=vision_config(attention_heads=2, num_attention_heads=None, **tower),
        image_token_index=tokenizer.image_token_id,
    )
    return config, hf.MllamaProcessor(
        hf.MllamaImageProcessor(size=TILE), tokenizer, chat_template("<|image|>")
    )


FAMILIES: dict[str, Callable[[], tuple[Any, Any]]] = {
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "mllama": _mllama,
}


def tiny(model_type: str, seed: int = 0) -> tuple[Any, Any]:
    """A Hugging Face model and its processor, by transformers' `model_type`."""
    if model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"No tiny model of type {model_type!r}. Choose among {', '.join(FAMILIES)}."
        )
    config, processor = FAMILIES[model_type]()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = hf.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():
            if not weight.any():  # projectors and gates that start at zero would hide the image
                weight.normal_(0.7 if weight.numel() == 1 else 0, 0.2)
    return model.eval(), processor
