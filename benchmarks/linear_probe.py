"""How well SmolVLM's patches tell their COCO class, by layer. It takes a few seconds a photo.

python benchmarks/linear_probe.py COCO_FOLDER OUT [--photos 100]
"""

import argparse
import time
from pathlib import Path

import vlm_lens as vl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("coco", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--photos", type=int, default=100)
arguments = parser.parse_args()

model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
photos = vl.data.coco_panoptic(arguments.coco).samples("fit")
sites = ["vision_projector.hook_out", *(f"blocks.{layer}.hook_visual" for layer in (7, 15, 22, 29))]
stored = model.collect(photos, sites, arguments.out / "activations", pool="grid", limit=arguments.photos)
for name, label in (("all classes", None), ("person", "person")):
    start = time.perf_counter()
    result = vl.probes.LinearProbe(label, per="patch").fit(stored)
    print(f"{name}: {result['label'].size} classes, fitted in {time.perf_counter() - start:.0f} s")
    print(result.to_pandas().round(3).to_string())
    result.plot().savefig(arguments.out / f"{name}.png")
