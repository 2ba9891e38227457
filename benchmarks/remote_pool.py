"""What the pool search loses against the exact one, on the stored activations of a finished local study.

    python benchmarks/remote_pool.py MODEL COCO STUDY/store SITE,SITE... TRANSPORT_FILE...

The remote back end's own passes are fed from the store in place of a server. Half of the fitting photos
give the scores' spread, as when one job can't hold them all.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import vlm_lens as vl
from vlm_lens.concepts import run
from vlm_lens.concepts.search.budget import readings
from vlm_lens.concepts.search.local import LocalBackend
from vlm_lens.concepts.search.remote import RemoteBackend


class FromStore(RemoteBackend):
    search = "pool"

    def transports(self, methods):
        return {}

    def layouts(self):
        data, (fit, heldout) = self.job.data, LocalBackend(self.job).layouts()
        photos = zip((*data.fit, *data.heldout), (*fit, *heldout), strict=True)
        self.layout = {photo.fingerprint() + photo.id: layout for photo, layout in photos}
        return fit, heldout

    def fill(self, outcomes, transports):
        for arms in readings(outcomes.missing()):
            group = self._group([arms], transports)
            group.head, self.seen = self.model.head, {}
            frozen = self._search_pools(group, len(self.job.data.fit) // 2)
            self._count(group, [arms], frozen, outcomes)

    def _pass(self, name, reducer, photos):
        state, group, (reading,) = None, reducer.group, reducer.group.readings
        for photo in photos:
            layout = self._layout(photo)
            if photo.fingerprint() not in self.seen:  # log-probabilities are dear, and the same in each pass
                x = self.job.store.read(photo.fingerprint(), [reading.site])[reading.site][layout["cells"]]
                self.seen[photo.fingerprint()] = group.features(reading, x)
            reducer.each = partial(lambda pair, found: [pair], (reading, self.seen[photo.fingerprint()]))
            state = reducer.update(state, {}, SimpleNamespace(labels=layout))
        return reducer.export(state) if hasattr(reducer, "export") else state


def main(name, coco, store, sites, *transports):
    model, data = vl.load(name), vl.data.coco_panoptic(coco)
    options = {"sites": sites.split(","), "transports": transports, "controls": "none", "progress": False}
    with tempfile.TemporaryDirectory() as out, torch.no_grad():
        exact = vl.dissect(model, data, Path(out) / "exact", store=store, **options)
        run.make_backend = FromStore
        pool = vl.dissect(model, data, Path(out) / "pool", store=store, **options)
    both = pool.detectors.merge(exact.detectors, on=["concept", "site", "transport"], suffixes=("", "_exact"))
    both = both[(both["fit_photos"] >= 5) & (both["heldout_photos"] >= 5)]
    both["same_item"] = both["token_id"] == both["token_id_exact"]
    columns = ["fit_iou_exact", "fit_iou", "heldout_iou_exact", "heldout_iou", "same_item"]
    print(both.groupby(["site", "transport"], sort=False)[columns].mean().round(4).to_string())
    change = (both["heldout_iou"] - both["heldout_iou_exact"]).groupby(both["concept"]).mean()
    print(f"Over {len(change)} concepts, held-out IoU changes by {change.mean():+.4f} ± {change.sem():.4f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
