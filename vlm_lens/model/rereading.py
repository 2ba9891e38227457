"""A few of a run's samples once more, for results that learn only at the end which photos they will show."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from vlm_lens.adapters.batch import Prepared
from vlm_lens.engine.reducers import photo_key
from vlm_lens.errors import InputError
from vlm_lens.model.feeding import read_data
from vlm_lens.model.run import Run


def read_again(run: Run, ids: Collection[str]) -> Iterator[tuple[str, Prepared]]:
    """Those with these ids whose photos are still what the run saw. An iterator's are gone."""
    if not ids or run.data is None:
        return
    adapter = run.model.adapter
    samples, _ = read_data(adapter, run.data, replace(run.options, skip_unreadable=True))
    for seen, sample in zip(run.part.seen, samples, strict=False):
        if seen.id in ids and seen.fault is None:
            with suppress(InputError):
                item = adapter.prepare(replace(sample, answer=None))
                if photo_key(item.tokens.photo_hashes) == seen.photo:
                    yield seen.id, item
