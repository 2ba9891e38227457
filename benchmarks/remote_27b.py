"""A client for Gemma 3 27B's architecture: the preset's dry run, and the peak memory of serialising full jobs.

    python benchmarks/remote_27b.py [COCO folder]

Without a folder, photos are scikit-image's. The maps are random, and nothing is sent anywhere.
"""

import resource
import sys
import tempfile
from itertools import cycle, islice

import torch

import vlm_lens as vl
from vlm_lens.concepts.search.on_server.reducers import Counts, Group, Reading
from vlm_lens.engine.plan import make_plan
from vlm_lens.lens.on_server.affine import Affine
from vlm_lens.remote import shipping
from vlm_lens.remote.jobs import Waiting, make_task, room_for_samples
from vlm_lens.testing.large import write_gemma3_27b


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def main():
    preset = vl.preset("gemma3-27b")
    with tempfile.TemporaryDirectory() as folder:
        model = vl.load(write_gemma3_27b(folder), remote=preset.remote)
    print(f"{sum(weight.numel() for weight in model.hf_model.parameters()):,} parameters; peak {peak()}")
    print(vl.dry_run.dissect(model, preset, **preset.options))

    if len(sys.argv) > 1:
        images = [photo.image() for photo in vl.data.coco_panoptic(sys.argv[1]).fit[:8]]
    else:
        images = [sample.images for sample in vl.data.example_photos()]
    probes = {"cka": vl.probes.CKA(), "fourier": vl.probes.Fourier(), "mass": vl.probes.AttentionMass()}
    print(vl.dry_run.probe(model, cycle(images), probes, limit=5000), f"\npeak {peak()}")

    # The study's largest job: two language sites' maps, and as many photos as fit beside them.
    d, sites = model.adapter.d_model, preset.options["sites"][-3:-1]
    readings = [
        Reading([(site, "ridge", "none", 1)], Affine(weight=torch.randn(d, d)), "logits") for site in sites
    ]
    group = Group(readings, torch.zeros(preset.concepts, 1, dtype=torch.long), [(0,)], 4, 0)
    client = model.runner.client
    task = make_task(client, make_plan(model.sites, {"study": Counts(group, {})}))
    batches = (model.prepare(image) for image in islice(cycle(images), preset.heldout_photos))
    parcels = Waiting(batches).within(room_for_samples(preset.remote, 8 * d * d), preset.heldout_photos)
    request = shipping.make_request(
        client.traced, client.layout, task, {"batches": [parcel.packed for parcel in parcels]}
    )
    print(f"A job of {len(parcels)} photos is {len(request) / 1e6:.0f} MB; peak {peak()}")


if __name__ == "__main__":
    main()
