"""The Gemma preset's plan on SmolVLM and a few photos, on a real server, against the local study and the dry run.

    python tests/ndif/serve.py python benchmarks/remote_study.py COCO OUT [trusted] [sandboxed]

The local study is kept in OUT and reused. With no mode named, only that is made, which needs no server.
Exits with 1 if a word differs, a number differs by more than 1e-3, or the bytes are over 20% from the dry run's.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import hf_hub_download

import vlm_lens as vl
from vlm_lens.data.labelled import LabelledPhoto

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SITES = ["vision_encoder.encoder_layers.11.hook_resid_post", "blocks.7.hook_visual"]
OPTIONS = {**vl.preset("gemma3-27b").options, "sites": SITES, "min_photos": 1, "draws": 20, "progress": False}
OPTIONS["runners_up"] = 0  # on so few photos many items tie, and ranking them takes most of the time
NUMBERS = ["threshold", "fit_iou", "heldout_iou"]


def few_photos(coco):
    """Three and two, with only the concepts in the first three: on a CPU, the search's time grows with concepts."""
    data = vl.data.coco_panoptic(coco).subset(3, 2)
    kept = sorted(set().union(*(photo.concepts for photo in data.fit)))
    numbers = np.full(len(data.concepts) + 1, -1, np.int32)  # the last entry answers for void
    numbers[kept] = range(len(kept))

    def renumbered(photos):
        return [LabelledPhoto(p.id, p.file, lambda p=p: numbers[p.mask()]) for p in photos]

    concepts = tuple(data.concepts[number] for number in kept)
    return replace(data, concepts=concepts, fit=renumbered(data.fit), heldout=renumbered(data.heldout))


def compare(local, remote):
    """Whether they agree, on every detector and control."""
    a, b = (pd.concat([study.detectors, study.controls], ignore_index=True) for study in (local, remote))
    words = int((a["token_id"] != b["token_id"]).sum())
    close = np.isclose(a[NUMBERS], b[NUMBERS], rtol=0, atol=1e-3, equal_nan=True).all()
    errors = ", ".join(f"{name} {error:.1e}" for name, error in (a[NUMBERS] - b[NUMBERS]).abs().max().items())
    print(f"  {len(a)} rows, {words} with another word. Largest differences: {errors}")
    return close and not words


def check(folder, data, local, mode):
    sandbox = {"trusted": False, "sandboxed": True}[mode]
    model = vl.load(folder, remote=replace(vl.preset("gemma3-27b").remote, sandbox=sandbox))
    plan = vl.dry_run.dissect(model, data, **OPTIONS).total
    with tempfile.TemporaryDirectory() as out:
        study = vl.dissect(model, data, out, **OPTIONS)
    client = model.runner.client
    print(f"{mode}: {study.meta['search']} search, {client.jobs} jobs (planned {plan.jobs})")
    ratios = []
    for way, measured, planned in (("up", client.bytes_up, plan.up), ("down", client.bytes_down, plan.down)):
        ratios.append(measured / planned)
        print(f"  {way}: {measured:,} bytes, {ratios[-1]:.3f} of the planned {planned:,}")
    return compare(local, study) and all(abs(ratio - 1) <= 0.2 for ratio in ratios)


def main(coco, out, *modes):
    folder = str(Path(hf_hub_download(MODEL, "config.json")).parent)
    data = few_photos(coco)
    if not (Path(out) / "study.json").exists():
        vl.dissect(vl.load(folder, device_map="cpu"), data, out, overwrite=True, **OPTIONS)
    passed = [check(folder, data, vl.load_study(out), mode) for mode in modes]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
