"""Does SmolVLM need an object's own tokens to say that it is there, and up to which layer?

python benchmarks/object_ablation.py COCO_FOLDER OUT_FOLDER

For each held-out photo, the largest of COCO's 80 things that fills from 2 tokens to half of them is asked about.
Its tokens, and then as many others, are set to the mean token of some fitting photos at one layer's input.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import vlm_lens as vl

THINGS = 80  # COCO Panoptic lists them first
LAYERS = (0, 4, 8, 12, 16, 20, 24, 28)
SITES = [f"blocks.{layer}.hook_resid_pre" for layer in LAYERS]
QUESTION = "Is there {} in the picture? Answer yes or no."
CONTROLS, MEAN_PHOTOS, DRAWS = 2, 12, 10_000


def questions(model, data):
    for photo in data.heldout:
        sample = data.sample(photo)
        boxes = model.prepare(sample.images).boxes(SITES[0])[0]
        pixels = vl.data.patch_labels(photo.mask(), boxes, len(data.concepts))
        # A little over half, since whole pixels are counted here and parts of pixels by the edit.
        share = pixels.labelled[:, :THINGS] / pixels.area[:, None]
        surely, perhaps = (share >= 0.53).sum(0), (share >= 0.47).sum(0)
        sizes = surely * ((surely >= 2) & (perhaps <= len(boxes) // 2))
        if sizes.any():
            name = data.concepts[int(sizes.argmax())]
            prompt = QUESTION.format(f"{'an' if name[0] in 'aeiou' else 'a'} {name}")
            yield replace(sample, prompt=prompt, metadata={"concept": name})


def measure(data):
    model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
    source = vl.edits.record(model, [photo.image() for photo in data.fit[:MEAN_PHOTOS]], SITES)
    thing = vl.edits.concept()
    chosen = {"object": thing, **{f"others {n}": vl.edits.random_like(thing, n) for n in range(CONTROLS)}}
    edits = {name: vl.edits.ablate(model, where, SITES, source=source) for name, where in chosen.items()}
    return model.sweep(questions(model, data), edits, answer="Yes")


def summary(result):
    """Means over photos, with 95% percentile intervals from resampling the photos."""
    effect = result.data.to_numpy()
    thing, others = effect[:, 0], effect[:, 1:].mean(1)
    drawn = np.random.default_rng(0).integers(len(effect), size=(DRAWS, len(effect)))
    low, high = np.quantile((thing - others)[drawn].mean(1), [0.025, 0.975], axis=0)
    columns = {"object": thing.mean(0), "others": others.mean(0), "difference": (thing - others).mean(0)}
    columns |= {"low": low, "high": high, "share lower": (thing < others).mean(0)}
    return pd.DataFrame(columns, pd.Index(LAYERS, name="layer"))


if __name__ == "__main__":
    coco, out = map(Path, sys.argv[1:])
    if not out.exists():
        measure(vl.data.coco_panoptic(coco)).save(out)
    result = vl.load_results(out)
    yes = np.exp(result["baseline"].to_numpy())
    print(
        f"{len(yes)} photos. Unedited, p(Yes) has mean {yes.mean():.2f}, and is over 0.5 in {(yes > 0.5).sum()}."
    )
    print(summary(result).round(3).to_string())
