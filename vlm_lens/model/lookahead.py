"""Counts each photo's samples before a run, so that a mean's state can let go of a photo after its last."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tqdm.auto import tqdm

from vlm_lens.adapters.tokens import Tokens
from vlm_lens.data.photos import load_photo, pixel_hash
from vlm_lens.data.samples import Sample
from vlm_lens.data.video import is_video
from vlm_lens.engine.plan import Plan
from vlm_lens.engine.reducers import Measuring, photo_key
from vlm_lens.errors import InputError

QUIET_SECONDS = 3  # before the progress bar shows


class PhotoCounts:
    """How many samples show each photo, within each group. It knows none where reading ahead can't be done.

    Args:
        plan: Photos are read ahead only if one of its probes takes a mean.
        samples: Those of the run. A stream is left untouched.
        sources_of: Gives a sample's photos and videos, as its prompt shows them.
        progress: Whether a long count shows a progress bar.
    """

    def __init__(
        self, plan: Plan, samples: Iterable[Sample], sources_of: Callable[[Sample], list[Any]], progress: bool
    ) -> None:
        self._groupby = plan.groupby
        self._counts = Counter[tuple[str, str]]()
        reducers = (reader.reducer for reader in plan.readers.values())
        takes_mean = any(isinstance(one, Measuring) and one.reduce == "mean" for one in reducers)
        if takes_mean and isinstance(samples, Sequence):
            self._count(samples, [sources_of(sample) for sample in samples], progress)

    def of(self, tokens: Tokens) -> int | None:
        """The number of samples that share this one's photo and group, itself included, if that is known."""
        return self._counts.get((photo_key(tokens.photo_hashes), self._group(tokens.metadata)))

    def _count(self, samples: Sequence[Sample], sources: list[list[Any]], progress: bool) -> None:
        distinct = {_handle(source): source for shown in sources for source in shown}
        # Videos are dear to decode twice, and an open file may not allow it.
        if any(is_video(source) or hasattr(source, "read") for source in distinct.values()):
            return
        bar = tqdm(
            distinct.items(),
            "Finding repeated photos",
            unit="photo",
            delay=QUIET_SECONDS,
            disable=not progress,
        )
        hashes = {handle: _hash(source) for handle, source in bar}
        for sample, shown in zip(samples, sources, strict=True):
            found = [hashes[_handle(source)] for source in shown]
            if all(found):
                self._counts[photo_key(found), self._group(sample.metadata)] += 1

    def _group(self, metadata: Any) -> str:
        return "" if self._groupby is None else str(metadata.get(self._groupby))


def _handle(source: Any) -> Any:
    """Equal for sources that are plainly the same, so that each is decoded once."""
    return source if isinstance(source, str | bytes | os.PathLike) else id(source)


def _hash(source: Any) -> str:
    try:
        return pixel_hash(load_photo(source))
    except InputError:  # the run reports it, or skips it, in its turn
        return ""
