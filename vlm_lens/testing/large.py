"""Gemma 3 27B's architecture without its gated files, for planning and for tests of size."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers as hf
from transformers.initialization import no_init_weights

from vlm_lens.testing.models import tiny

NOISE_VALUES = 1_000_003  # a prime, so that no two rows of a weight repeat each other


def gemma3_27b(layers: int = 62, tower_layers: int = 27) -> tuple[Any, Any]:
    """A config from the published sizes, and the real image processor over a byte tokenizer."""
    small, processor = tiny("gemma3")
    text = {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": layers,
        "vocab_size": 262208,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    vision = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": tower_layers,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    }
    tokens = {
        key: getattr(small.config, key) for key in ("boi_token_index", "eoi_token_index", "image_token_index")
    }
    config = hf.Gemma3Config(text_config=text, vision_config=vision, dtype="bfloat16", **tokens)
    images = hf.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    return config, hf.Gemma3Processor(images, processor.tokenizer, processor.chat_template, 256)


def write_gemma3_27b(folder: str | os.PathLike[str]) -> str:
    """A checkpoint that has no weights."""
    for part in gemma3_27b():
        part.save_pretrained(folder)
    return os.fspath(folder)


def with_random_weights(config: Any, device: str = "cpu") -> Any:
    """The model in its config's dtype. Its matrices repeat one run of noise, since drawing billions takes minutes."""
    with torch.device(device), no_init_weights():
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=config.dtype)
    model.tie_weights()
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 1:  # Gemma's own norms add one to their weights
                    weight.fill_(isinstance(module, torch.nn.LayerNorm) and name == "weight")
                    continue
                noise = (0.02 * torch.randn(min(NOISE_VALUES, weight.numel()), generator=random)).to(weight)
                for part in weight.view(-1).split(NOISE_VALUES):
                    part.copy_(noise[: len(part)])
    return model.eval()
