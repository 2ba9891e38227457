"""Each photo's one pass through the model, into the store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from vlm_lens.concepts.search.backend import Job
from vlm_lens.concepts.search.catalogue import list_photos
from vlm_lens.concepts.settings import make_arms
from vlm_lens.data.labelled import LabelledPhoto
from vlm_lens.lens.fit_run import FitRun
from vlm_lens.lens.on_server.records import Records
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce


class PhotoBatch(NamedTuple):
    photos: Sequence[LabelledPhoto]
    records: Records
    takes_gradients: bool


def record_photos(job: Job, fit: FitRun) -> None:
    """Runs the photos that the store lacks. The fit's gradients are taken on the same forward pass."""
    batches = list(_missing(job, fit))
    job.store.require_space(_bytes_to_write(job, fit, batches))
    mine: list[PhotoBatch] = []
    for kind in (False, True):  # shared apart, since gradients cost far more
        mine += job.processes.share([batch for batch in batches if batch.takes_gradients is kind])
    options = Options(batch_size=job.batch_size, progress=False)
    sweeps = fit.pending.jacobian()
    with job.bar("Reading photos", sum(len(batch.photos) for batch in mine), "photo") as bar:
        for photos, records, takes_gradients in mine:
            reducers: dict[str, Any] = {"records": records, **({"sweeps": sweeps} if takes_gradients else {})}
            states = reduce(job.model, list(map(job.sample, photos)), reducers, options).states
            made = dict(states["records"][None])
            for photo in photos:
                job.store.write(photo.fingerprint(), made[photo.id])
            if takes_gradients and fit.kept_gradients:
                fit.kept_gradients.save(photos[0].id, [photo.id for photo in photos], states["sweeps"][None])
            bar.update(len(photos))
    job.processes.on_main(lambda: list_photos(job))


def _missing(job: Job, fit: FitRun) -> Iterator[PhotoBatch]:
    data = job.data
    done = fit.kept_gradients.covered() if fit.kept_gradients else fit.plan.photos
    for photos, records, takes_gradients in (
        (data.heldout, Records(job.sites), False),
        ([photo for photo in data.fit if photo.id not in done], fit.pending.records(), True),
        ([photo for photo in data.fit if photo.id in done], fit.pending.records(), False),
    ):
        wanted = [
            p for p in photos if takes_gradients or not job.store.held(p.fingerprint()) >= records.names
        ]
        for start in range(0, len(wanted), job.batch_size):
            yield PhotoBatch(wanted[start : start + job.batch_size], records, takes_gradients)


def _bytes_to_write(job: Job, fit: FitRun, batches: list[PhotoBatch]) -> int:
    """Records, one site's features, transports and their makings, and outcomes."""
    model = job.model
    data = job.data
    plan = fit.pending
    d_model = model.adapter.d_model
    widest = max(d_model, *(model.sites[site].width or 0 for site in job.sites))
    first = (model.adapter.prepare(job.sample(photo)) for photo in data.fit[:4])
    cells = max(int(item.tokens.patches["visual"].used.sum()) for item in first)

    def row_bytes(name: str) -> int:
        if name not in model.sites:
            return 4 * d_model if name == "values" else 80
        site = model.sites[name]
        is_narrow = model.hf_model.dtype == torch.bfloat16 and site.part != "vision"
        return (site.width or d_model) * (2 if is_narrow else 4)

    size = sum(len(batch.photos) * cells * sum(map(row_bytes, batch.records.names)) for batch in batches)
    if (features := 4 * len(data.fit) * cells * widest) > job.memory // 2:
        size += features * job.processes.count
    # A transport is written to the store and to the output folder, and a checkpoint beside the one it replaces.
    size += 2 * sum(plan.map_bytes(method, site) for method, sites in plan.methods.items() for site in sites)
    size += (
        2
        * job.processes.count
        * max((part.sums_bytes(part.sites) for part in plan.split(job.memory)), default=0)
    )
    if sweeps := plan.jacobian():
        passes_each = sweeps.sweeps * d_model // len(data.fit) + 1
        swept = sum(len(batch.photos) for batch in batches if batch.takes_gradients)
        size += 4 * widest * len(sweeps.sites) * passes_each * swept
    arms = make_arms(job.sites, fit.plan.methods, job.settings)
    return size + 16 * len(data.heldout) * len(data.concepts) * len(arms)
