"""The cost of a reference model's forward pass as visual tokens grow, and a check that real parts learn.

python benchmarks/paradigms.py scaling
python benchmarks/paradigms.py learning COCO_DIR
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from vlm_lens.paradigms import ReferenceConfig, train
from vlm_lens.paradigms.training.building import parse_variant
from vlm_lens.paradigms.training.cost import cost, standard_input

VARIANTS = ("in-ct", "hybrid", "lw-at", "lw-gc", "lw-gc-4")
TOKENS = (64, 128, 256, 512, 1024, 2048)


def make_model(variant):
    """Random weights. The encoder is one small block, so that the figures are the paradigm's own."""
    vision = hf.SiglipVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=4,
        vision_use_head=False,
    )
    text = hf.LlamaConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    config = ReferenceConfig(vision, text, 1000, **parse_variant(variant))
    return hf.AutoModelForImageTextToText.from_config(config).eval()


def peak_bytes(run):
    """The most that tensors hold at once, beyond weights and inputs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def seconds(run):
    """Processor time, the least of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


@torch.no_grad()
def scaling(_):
    torch.set_num_threads(1)
    tables = {"milliseconds": {}, "peak MB": {}, "GFLOP": {}}
    for variant in VARIANTS:
        model, rows = make_model(variant), []
        for tokens in TOKENS:
            inputs = standard_input(model.config, tokens // model.config.tokens_per_tile)

            def run(model=model, inputs=inputs):
                model(**inputs, use_cache=True, logits_to_keep=1)

            rows.append(
                (seconds(run) * 1e3, peak_bytes(run) / 1e6, cost(model, inputs)["forward_flops"] / 1e9)
            )
        for table, row in zip(tables.values(), np.transpose(rows), strict=True):
            table[variant] = row
    for name, table in tables.items():
        print(f"\n| {name} | {' | '.join(map(str, TOKENS))} | bend |\n|{'---|' * (len(TOKENS) + 2)}")
        for variant, row in table.items():
            print(f"| {variant} | {' | '.join(f'{x:.3g}' for x in row)} | {bend(row):.2f} |")


def bend(row):
    """The cost of a further token from 1,024 to 2,048, over that from 64 to 1,024. A straight line gives 1."""
    return ((row[-1] - row[-2]) / (TOKENS[-1] - TOKENS[-2])) / ((row[-2] - row[0]) / (TOKENS[-2] - TOKENS[0]))


def learning(arguments):
    """First-stage steps of the `small` config. Every step sees the same photos, so its losses compare."""
    captions = json.loads((arguments.coco / "annotations/captions_val2017.json").read_text())
    files = {image["id"]: image["file_name"] for image in captions["images"]}
    texts = {row["image_id"]: row["caption"] for row in captions["annotations"]}
    records = [
        {
            "image": files[photo],
            "conversations": [{"from": "human", "value": "Caption:"}, {"from": "gpt", "value": texts[photo]}],
        }
        for photo in sorted(texts)[: arguments.photos]
    ]
    for variant in arguments.variants:
        with tempfile.TemporaryDirectory() as folder:
            (data := Path(folder, "captions.json")).write_text(json.dumps(records))
            stage = {
                "name": "align",
                "data": str(data),
                "images": str(arguments.coco / "val2017"),
                "warmup": 0,
            }
            stage |= {
                "steps": arguments.steps,
                "batch_size": len(records),
                "learning_rates": {"connector": 1e-3},
            }
            trainer = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
            changes = {"variant": variant, "out": folder, "stages": [stage], "trainer": trainer}
            train("small", [f"{name}={json.dumps(value)}" for name, value in changes.items()])
            log = json.loads(Path(folder, "run.json").read_text())["stages"][0]["log"]
        print(variant, *(f"{entry['loss']:.3f}" for entry in log), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("scaling").set_defaults(run=scaling)
    real = commands.add_parser("learning")
    real.add_argument("coco", type=Path)
    real.add_argument("--steps", type=int, default=4)
    real.add_argument("--photos", type=int, default=2)
    real.add_argument("--variants", nargs="+", default=VARIANTS)
    real.set_defaults(run=learning)
    hf.logging.disable_progress_bar()
    (arguments := parser.parse_args()).run(arguments)
