"""What stacking variants saves, and what the patching recipe's `torch.no_grad()` does. Use an idle machine.

    python benchmarks/sweeps.py

The counts are those of launches.py, on its narrow 62-layer Gemma 3. The times are SmolVLM's, as ratios within one run.
"""

import time
import warnings

import numpy as np
import torch
from launches import LAYERS, Queue, deep_model

import vlm_lens as vl

BATCH = 16
QUESTION = "Is there a cat in the picture? Answer yes or no."


def timed(work):
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def count_launches(size):
    """Of an exact sweep over every layer's attention, for one photo."""
    model = deep_model(LAYERS)
    edit = vl.edits.ablate(model, sites="blocks.*.attn.hook_z", tokens="all", method="zero")
    with Queue(model.hf_model) as queue:
        model.sweep(vl.testing.photo(48, 40), edit, QUESTION, answer="Y", batch_size=size, progress=False)
    return f"{queue.counts['launches']:,} launches and {queue.counts['stalls']:,} stalls"


def time_head_sweep(model, photo):
    """Over six layers from the middle, whose cost is the mean of all."""
    heads = vl.edits.ablate(model, sites="blocks.1[2-7].attn.hook_z", tokens="all", method="zero")

    def sweep(**options):
        return model.sweep(
            photo, heads, QUESTION, answer="Yes", by=("site", "head"), progress=False, **options
        )

    sweep(method="attribution")  # after which the tower's output is reused
    single, expected = timed(sweep)
    stacked, found = timed(lambda: sweep(batch_size=BATCH))
    np.testing.assert_allclose(found.data, expected.data, atol=1e-3)
    linear, _ = timed(lambda: sweep(method="attribution"))
    return f"{single:.1f} s singly, {stacked:.1f} s in batches of {BATCH}, {linear:.1f} s by attribution"


def time_patching(model, photo):
    batch = model.prepare(photo, QUESTION)

    def patch_three():
        for layer in (5, 15, 25):
            model.run_with_hooks(batch, [(f"blocks.{layer}.attn.hook_z", lambda x, hook: x * 0)])

    slow, _ = timed(patch_three)
    with torch.no_grad():
        model(batch)
        fast, _ = timed(patch_three)
    return f"{slow / fast:.1f}x ({slow:.1f} s against {fast:.1f} s for three runs)"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for size in (1, BATCH):
        print(f"{LAYERS} sites, batch_size={size}:", count_launches(size))
    smolvlm = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
    cat = vl.data.example_photos()[0].images
    print("54 heads:", time_head_sweep(smolvlm, cat))
    print("patching under no_grad:", time_patching(smolvlm, cat))
