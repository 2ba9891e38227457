"""Each family as a tiny random model with its real processor, built offline."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf

from vlm_lens.errors import UnsupportedModelError
from vlm_lens.paradigms.auto import ReferenceConfig
from vlm_lens.paradigms.training.building import make_processor, parse_variant
from vlm_lens.testing.parts import TILE, byte_tokenizer, chat_template, text_config, vision_config

REFERENCE_PARTS = {
    "in-ct": ("siglip_vision_model", "llama"),
    "lw-gc": ("siglip_vision_model", "llama"),
    "lw-at": ("siglip_vision_model", "qwen2"),
    "hybrid": ("clip_vision_model", "llama"),
}
REFERENCE_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role[0] | upper }}:{{ message.content }}"
    "{{ '</s>' if message.role == 'assistant' else '\\n' }}{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)


def _reference(variant: str) -> tuple[Any, Any]:
    """Between them, the variants cover both kinds of encoder and of language model."""
    settings = parse_variant(variant)
    tokenizer = byte_tokenizer()
    encoder, language = REFERENCE_PARTS[settings["paradigm"]]
    vision = hf.AutoConfig.for_model(encoder, **vision_config(vision_use_head=False))
    text = hf.AutoConfig.for_model(language, **text_config(tokenizer))
    tokenizer.chat_template = REFERENCE_TEMPLATE
    processor = make_processor(variant, vision, tokenizer)
    return ReferenceConfig(vision, text, processor.image_token_id, **settings), processor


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


def _idefics3(name: str = "Idefics3") -> tuple[Any, Any]:
    labels = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(
        unnamed=["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels]
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    parts = [getattr(hf, f"{name}ImageProcessor")(**sizes), tokenizer]
    parts += [hf.SmolVLMVideoProcessor(**sizes)] if name == "SmolVLM" else []
    processor = getattr(hf, f"{name}Processor")(
        *parts, image_seq_len=16, chat_template=chat_template("<image>")
    )
    config = getattr(hf, f"{name}Config")(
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


def _llava(name: str = "Llava") -> tuple[Any, Any]:
    tokenizer = byte_tokenizer({"image_token": "<image>"})
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [32, 96]]} if name == "LlavaNext" else {}
    images = getattr(hf, f"{name}ImageProcessor")(size={"shortest_edge": 32}, crop_size=TILE, **grids)
    counting = {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    config = getattr(hf, f"{name}Config")(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=vision_config(model_type="clip_vision_model"),
        image_token_index=tokenizer.image_token_id,
        **grids,
    )
    template = chat_template("<image>")
    return config, getattr(hf, f"{name}Processor")(images, tokenizer, chat_template=template, **counting)


def _llava_onevision() -> tuple[Any, Any]:
    """As in the real one, the patch size doesn't divide the tile."""
    tokenizer = byte_tokenizer({"image_token": "<image>", "video_token": "<video>"})
    tile = {"height": 34, "width": 34}
    grids = [[34 * rows, 34 * columns] for rows in (1, 2) for columns in (1, 2, 3)]
    config = hf.LlavaOnevisionConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config=vision_config(model_type="siglip_vision_model", vision_use_head=False, image_size=34),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grids,
    )
    return config, hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=tile, image_grid_pinpoints=grids),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=tile),
        num_image_tokens=64,
        vision_feature_select_strategy="full",
        chat_template=chat_template("<image>", "<video>"),
    )


def _qwen(name: str, **tower: Any) -> tuple[Any, Any]:
    named = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    tokenizer = byte_tokenizer({f"{role}_token": f"<|{token}|>" for role, token in named.items()})
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"head_dim": 8} if name == "Qwen3VL" else {}
    config = getattr(hf, f"{name}Config")(
        text_config=text_config(tokenizer, rope_parameters=rope, **text),
        vision_config={"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2, **tower},
        **{f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in named},
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 32 * 32, "longest_edge": 56 * 56}}
    if name == "Qwen3VL":
        videos = hf.Qwen3VLVideoProcessor(
            cap_pixels_per_frame=False, patch_size=4, size={"shortest_edge": 64 * 64, "longest_edge": 96 * 96}
        )
    else:
        videos = hf.Qwen2VLVideoProcessor(**sizes, cap_pixels_per_frame=False)
    template = chat_template(
        *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    )
    return config, getattr(hf, f"{name}Processor")(
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos, template
    )


def _paligemma(**text: Any) -> tuple[Any, Any]:
    tokenizer = byte_tokenizer({"image_token": "<image>"})
    config = hf.PaliGemmaConfig(
        text_config=text_config(tokenizer, head_dim=8, **text),
        vision_config=vision_config(model_type="siglip_vision_model", vision_use_head=False),
        image_token_index=tokenizer.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    processor = hf.PaliGemmaProcessor(hf.SiglipImageProcessor(size=TILE, image_seq_length=64), tokenizer)
    config.text_config.vocab_size = len(tokenizer)  # the processor adds tokens for places and masks
    return config, processor


def _internvl() -> tuple[Any, Any]:
    named = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    tokenizer = byte_tokenizer({f"{role}_token": token for role, token in named.items()})
    config = hf.InternVLConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        vision_config=vision_config(use_qk_norm=True, layer_scale_init_value=0.5),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=16,
    )
    images = hf.GotOcr2ImageProcessor(size=TILE, max_patches=4)
    videos = hf.InternVLVideoProcessor(size=TILE)
    return config, hf.InternVLProcessor(
        images, tokenizer, videos, 16, chat_template("<IMG_CONTEXT>", "<video>")
    )


def _idefics() -> tuple[Any, Any]:
    """As in the real one, the last tokens have embeddings and logits of their own."""
    tokenizer = byte_tokenizer(unnamed=["<fake_token_around_image>", "<image>", "<end_of_utterance>"])
    text = text_config(tokenizer, vocab_size=len(tokenizer) - 3, additional_vocab_size=3)
    del text["num_key_value_heads"]
    latents = {"n_latents": 12, "depth": 1, "n_heads": 2, "head_dim": 8}
    config = hf.IdeficsConfig(
        **text,
        cross_layer_interval=2,
        qk_layer_norms=True,
        use_resampler=True,
        vision_config=vision_config(embed_dim=24, hidden_size=None),
        perceiver_config={f"resampler_{name}": value for name, value in latents.items()},
    )
    return config, hf.IdeficsProcessor(hf.IdeficsImageProcessor(image_size=32), tokenizer)


_QWEN_TOWER = {"hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 32}
_SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 11}

FAMILIES: dict[str, Callable[[], tuple[Any, Any]]] = {
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "smolvlm": partial(_idefics3, "SmolVLM"),
    "llava": _llava,
    "llava_next": partial(_llava, "LlavaNext"),
    "llava_onevision": _llava_onevision,
    "qwen2_vl": partial(_qwen, "Qwen2VL", embed_dim=24, hidden_size=32, mlp_ratio=2),
    "qwen2_5_vl": partial(_qwen, "Qwen2_5_VL", **_QWEN_TOWER, window_size=24, fullatt_block_indexes=[2]),
    "qwen3_vl": partial(
        _qwen, "Qwen3VL", **_QWEN_TOWER, num_position_embeddings=16, deepstack_visual_indexes=[0, 1]
    ),
    "paligemma": partial(_paligemma, model_type="gemma"),
    "paligemma2": partial(_paligemma, model_type="gemma2", **_SOFT_CAPS),
    "internvl": _internvl,
    "mllama": _mllama,
    "idefics": _idefics,
    **{variant: partial(_reference, variant) for variant in ("in-ct", "lw-gc", "lw-at", "hybrid")},
}


def tiny(model_type: str, seed: int = 0) -> tuple[Any, Any]:
    """A Hugging Face model and its processor, by transformers' `model_type`, "paligemma2", or a paradigm's name."""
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
