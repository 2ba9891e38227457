"""What probes cost on SmolVLM, as ratios within one run. Use an idle machine.

python benchmarks/probe_cost.py forward      CKA, Fourier and PCA against a plain forward pass
python benchmarks/probe_cost.py generation   attention mass against plain generation
python benchmarks/probe_cost.py word_maps    the default word maps against plain generation
python benchmarks/probe_cost.py memory       peak memory for 200 photos against 20 (Linux)

Both sides of a ratio start from the photo, and the probes' side ends with finished results.
"""

import re
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

import vlm_lens as vl

PROMPT = "Describe the image."
CAPTION = "A close view of the thing in the middle of the picture, with softer shapes and colours behind it."
REPLY = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False}


def photos(count):
    """Different crops of the example photos, made as they are needed."""
    originals = [sample.images for sample in vl.data.example_photos()]
    for i in range(count):
        photo, margin = originals[i % 4], i // 4
        yield photo.crop((margin, margin, photo.width - margin, photo.height - margin))


def representation_probes(model, count):
    probes = [vl.probes.CKA(), vl.probes.Fourier(), vl.probes.PCA()]
    samples = (vl.Sample(photo, PROMPT, CAPTION) for photo in photos(count))
    model.probe(samples, probes, early_stop=False, progress=False)


def attention_mass(model, count):
    model.probe(photos(count), vl.probes.AttentionMass(), PROMPT, generate=REPLY, progress=False)


def word_maps(model, count):
    model.probe(photos(count), vl.probes.WordMaps(), PROMPT, generate=REPLY, progress=False)


def plain_inputs(model, count, answer):
    text = model.prepare(next(photos(1)), PROMPT, answer=answer).prepared[0].text
    for photo in photos(count):
        yield model.processor(text=text, images=[photo], return_tensors="pt")


@torch.no_grad()
def plain_forward(model, count):
    for inputs in plain_inputs(model, count, CAPTION):
        model.hf_model(**inputs, use_cache=False, logits_to_keep=1)


def plain_generation(model, count):
    for inputs in plain_inputs(model, count, None):
        model.hf_model.generate(**inputs, **REPLY)


@contextmanager
def without_tower(model):
    """The tower and image processor return a stored answer, which leaves the language model's own cost."""
    tower, images = model.hf_model.model.vision_model, model.processor.image_processor
    pixels = images(next(photos(1)), return_row_col_info=True)
    with torch.no_grad():
        features = tower(torch.stack(list(pixels["pixel_values"][0])))
    tower.forward = lambda *_, **__: type(features)(last_hidden_state=features.last_hidden_state)
    images.preprocess = lambda *_, **__: pixels.copy()
    yield
    del tower.forward, images.preprocess


def compare(label, model, plain, probed, count, rounds):
    """Turn and turn about, keeping each side's best, so that a passing disturbance can't decide the ratio."""
    times = {plain: [], probed: []}
    for _ in range(rounds):
        for function, seconds in times.items():
            start = time.perf_counter()
            function(model, count)
            seconds.append((time.perf_counter() - start) / count)
    base, cost = min(times[plain]), min(times[probed])
    print(
        f"{label}, {count} photos: {base:.3f} s a photo plain, {cost:.3f} s probed, ratio {cost / base:.3f}"
    )


def speed(model, plain, probed, count):
    with without_tower(model):
        probed(model, 2)  # imports and first calls
        compare("language model alone", model, plain, probed, count, rounds=2)
    compare("whole model", model, plain, probed, count, rounds=2)


def peak_megabytes(model, count):
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    representation_probes(model, count)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory(model):
    few, many = peak_megabytes(model, 20), peak_megabytes(model, 200)
    print(f"peak resident memory: {few:.0f} MB for 20 photos, {many:.0f} MB for 200, ratio {many / few:.3f}")


BENCHMARKS = {
    "forward": lambda model: speed(model, plain_forward, representation_probes, 12),
    "generation": lambda model: speed(model, plain_generation, attention_mass, 4),
    "word_maps": lambda model: speed(model, plain_generation, word_maps, 2),
    "memory": memory,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    smolvlm = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True, device_map="cpu")
    smolvlm.reuse = False  # or photos from an earlier round would skip the tower on the probes' side
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"{name} ({torch.get_num_threads()} threads)")
        BENCHMARKS[name](smolvlm)
