"""The folder in which the manual's examples run: photos, data, and tiny random models.

Each model lies under its Hugging Face name, where transformers looks first, and is as deep as the real one,
so the examples' site names are tested too.
"""

import json

import av
import numpy as np
import torch
import transformers as hf

import vlm_lens as vl
from vlm_lens.testing.parts import byte_tokenizer, text_config, vision_config

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ("cat.jpg", "dog.jpg", "beach.jpg", "sofa.jpg")
CONCEPTS = ("person", "cat", "dog", "sky", "sea")


def write_data(root):
    (root / "photos").mkdir()
    for seed, name in enumerate(PHOTOS):
        for folder in (root, root / "photos"):
            vl.testing.photo(320, 240, seed).save(folder / name)
    records = [{"image": f"photos/{name}", "prompt": "What is this?", "task": "naming"} for name in PHOTOS]
    (root / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    with av.open(str(root / "clip.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", rate=5, width=64, height=48)
        for seed in range(10):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(vl.testing.photo(64, 48, seed)))))
        file.mux(stream.encode())
    for path in vl.testing.write_coco(root / "coco", fit=4, heldout=3).glob("annotations/*.json"):
        labels = json.loads(path.read_text())
        for category, name in zip(labels["categories"], CONCEPTS, strict=True):
            category["name"] = name
        path.write_text(json.dumps(labels))


def write_models(root):
    torch.manual_seed(0)
    video_model = vl.testing.tiny("smolvlm")
    models = {
        SMOLVLM: _smolvlm(),
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": _deepened(*video_model, blocks=30, tower=12),
        "google/gemma-3-27b-it": _deepened(*vl.testing.tiny("gemma3"), blocks=62, tower=27),
        "google/siglip2-base-patch16-224": _encoder(),
        "HuggingFaceTB/SmolLM2-135M-Instruct": _language_model(),
    }
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(root / name)


def _smolvlm():
    """The real tokenizer and template, so words are split as they would be, and 64 tokens a view."""
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, **sizes)
    heads = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.Idefics3Config(
        text_config=text_config(processor.tokenizer, model_type="llama", num_hidden_layers=30, **heads),
        vision_config=vision_config(image_size=64, num_hidden_layers=12),
        image_token_id=processor.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        scale_factor=2,
    )
    return hf.AutoModelForImageTextToText.from_config(config), processor


def _deepened(model, processor, blocks, tower):
    text, vision = model.config.text_config, model.config.vision_config
    text.num_hidden_layers, vision.num_hidden_layers = blocks, tower
    if getattr(text, "layer_types", None):
        text.layer_types = (text.layer_types * blocks)[:blocks]
    deep = hf.AutoModelForImageTextToText.from_config(model.config)
    deep.load_state_dict(model.state_dict(), strict=False)  # for the projector, which would start at zero
    return deep, processor


def _encoder():
    config = hf.SiglipVisionConfig(**vision_config())
    return hf.SiglipVisionModel(config), hf.SiglipImageProcessor(size={"height": 32, "width": 32})


def _language_model():
    tokenizer = byte_tokenizer()
    return hf.LlamaForCausalLM(hf.LlamaConfig(**text_config(tokenizer))), tokenizer
