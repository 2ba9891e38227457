"""Gemma 3 27B's architecture without its gated files, for planning and for tests of size."""

from __future__ import annotations

import os

import transformers as hf

from vlm_lens.testing.models import tiny


def write_gemma3_27b(folder: str | os.PathLike[str]) -> str:
    """A config from the published sizes, and the real image processor over a byte tokenizer. No weights."""
    small, processor = tiny("gemma3")
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "vocab_size": 262208}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    text |= {"query_pre_attn_scalar": 168, "sliding_window": 1024}
    vision = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    }
    vision |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    tokens = {
        key: getattr(small.config, key) for key in ("boi_token_index", "eoi_token_index", "image_token_index")
    }
    config = hf.Gemma3Config(text_config=text, vision_config=vision, dtype="bfloat16", **tokens)
    config.save_pretrained(folder)
    images = hf.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    hf.Gemma3Processor(images, processor.tokenizer, processor.chat_template, 256).save_pretrained(folder)
    return os.fspath(folder)
