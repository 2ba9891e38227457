"""What a study loses when its maps are cut to a rank.

    python benchmarks/study_rank.py MODEL COCO SITE,SITE... RANK,RANK... [STORE]

It fits on every other photo of the fitting split and scores on the rest, so the held-out split stays unseen.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import vlm_lens as vl

KEYS = ["site", "transport", "concept"]


def main(name, coco, sites, ranks, store=None):
    model = vl.load(name)
    data = vl.data.coco_panoptic(coco)
    data = replace(data, fit=data.fit[::2], heldout=data.fit[1::2])
    options = {"sites": sites.split(","), "transports": ["blend_forward", "ridge"], "controls": "none"}
    with tempfile.TemporaryDirectory() as out:

        def scores(rank):
            folder = Path(out) / str(rank)
            kept = store or Path(out) / "store"
            study = vl.dissect(model, data, folder, store=kept, rank=rank, progress=False, **options)
            table = study.detectors[study.detectors["concept"].isin(study.meta["common"])]
            return table.set_index(KEYS)["heldout_iou"]

        whole = scores(None)
        print(f"{len(data.fit)} and {len(data.heldout)} photos. Whole maps:")
        print(whole.groupby(KEYS[:2]).agg(["mean", "count"]).round(4), flush=True)
        for rank in map(int, ranks.split(",")):
            print(f"Change at rank {rank}, with its standard error over concepts:")
            print((scores(rank) - whole).groupby(KEYS[:2]).agg(["mean", "sem"]).round(4), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
