"""Lists a study's stored photos as a collection, so that `vl.load_activations` opens them."""

from __future__ import annotations

import torch

from vlm_lens.adapters.tokens import IMAGE, Patches
from vlm_lens.concepts.search.backend import Job
from vlm_lens.data.labelled import VOID
from vlm_lens.engine.collector import describe_rows
from vlm_lens.engine.reducers import photo_key
from vlm_lens.results.activations.catalogue import FILE, read_catalogue
from vlm_lens.results.activations.writing import CollectionWriter
from vlm_lens.storage.atomic import together
from vlm_lens.storage.files import unless_damaged, versions
from vlm_lens.storage.fingerprints import digest


def list_photos(job: Job) -> None:
    """The records stay as they are. A store that several studies share lists those of the latest."""
    store = job.store
    folder = f"rows-{digest(job.data.fingerprint(), job.sites)[:12]}"
    with unless_damaged():
        if read_catalogue(store.folder / FILE).folder == folder:
            return
    with together(store.folder) as waiting:
        writer = CollectionWriter(waiting, folder, dict.fromkeys(job.sites, 0), token_text=str)
        for split in ("fit", "heldout"):
            for photo in getattr(job.data, split):
                pixels = photo.fingerprint()
                mask = torch.from_numpy(photo.mask())
                masks = {job.data.concepts[n]: mask == n for n in mask.unique().tolist() if n != VOID}
                record = store.photos.read(store.name(pixels), [*job.sites, "boxes"])
                cells = Patches(len(record["boxes"]), boxes=record["boxes"].float(), image=0)
                record |= describe_rows(0, cells, {"role": torch.tensor(IMAGE)}, list(masks.values()))
                sample = {
                    "sample": photo.id,
                    "photo": photo_key([pixels]),
                    "masks": list(masks),
                    "files": [],
                    "sizes": [list(mask.shape[::-1])],
                    "pixel_hashes": [pixels],
                    "split": split,
                }
                writer.refer(f"{store.photos.folder.name}/{store.name(pixels)}", record, sample)
        writer.finish(_provenance(job), []).save(store.folder / FILE)


def _provenance(job: Job) -> dict[str, object]:
    adapter = job.model.adapter
    return {
        "model": job.model.identity,
        "dtype": job.model.runner.dtype,
        "processor_kwargs": adapter.processor_kwargs,
        "chat_template_kwargs": adapter.template_kwargs,
        "prompt": job.settings.prompt,
        "samples": len(job.data.fit) + len(job.data.heldout),
        "edits": [],
        "hooks": [],
        "settings": {"tokens": {site: ["image"] for site in job.sites}, "pool": "grid"},
        "versions": versions(),
    }
