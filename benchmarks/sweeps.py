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


def count_launches(layers=LAYERS):
    """For each job, its launches and stalls with batches of one and of BATCH."""
    model = deep_model(layers)
    photo = vl.testing.photo(48, 40)
    heads = vl.edits.ablate(model, sites="blocks.*.attn.hook_z", tokens="all", method="zero")
    jobs = {
        "sweep by site": lambda **size: model.sweep(photo, heads, QUESTION, answer="Y", **size),
        "Jacobian of one photo": lambda **size: vl.fit_transport(
            model, [photo], method="jacobian", sites="blocks.*0.hook_visual", **size
        ),
    }
    counts = {}
    for name, job in jobs.items():
        for size in (1, BATCH):
            with Queue(model.hf_model) as queue:
                job(batch_size=size, progress=False)
            counts[name, size] = queue.counts
    return counts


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
    for (job, size), counts in count_launches().items():
        print(f"{job}, batch_size={size}: {counts['launches']:,} launches and {counts['stalls']:,} stalls")
    smolvlm = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
    cat = vl.data.example_photos()[0].images
    print("54 heads:", time_head_sweep(smolvlm, cat))
    print("patching under no_grad:", time_patching(smolvlm, cat))
