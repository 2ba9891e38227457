"""Checks that spare a long run from ending at its last sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from vlm_lens.data.photos import check_photo
from vlm_lens.data.questions.conversations import media_parts
from vlm_lens.data.samples import Columns, Folder, Prompt, Sample, file_names, sample_name, stream_samples
from vlm_lens.data.text import first_few
from vlm_lens.data.video import Video, as_video, is_video
from vlm_lens.errors import InputError, PhotoError


def checked_samples(
    data: Any,
    prompt: Prompt | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    check: Callable[[Sample], object] | None = None,
    *,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> tuple[Iterable[Sample], int | None]:
    """The first `limit` samples and their number. Streams aside, their files' headers are read first.

    With `skip_unreadable`, faulty files are let through, for `prepare` to raise `PhotoError` on each.
    `check` is called on each sample, and raises if the model can't take its prompt.
    """
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    samples, total, listed = stream_samples(data, prompt, columns, image_folder)
    if limit is not None:
        samples = islice(samples, limit)
        total = limit if total is None else min(total, limit)
    if not listed:
        return samples, total
    chosen = list(samples)
    if check is not None:
        for number, sample in enumerate(chosen, 1):
            try:
                check(sample)
            except InputError as error:
                raise type(error)(f"{sample_name(sample) or f'Sample {number}'}: {error}") from None
    if not skip_unreadable:
        faults = [_named_fault(sample, number) for number, sample in enumerate(chosen, 1)]
        _refuse([fault for fault in faults if fault], len(chosen))
    return chosen, total


def readable_samples(
    data: Any,
    prompt: Prompt | None = None,
    limit: int | None = None,
    *,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> list[Sample]:
    """Those that `skip_unreadable` would keep, as far as headers tell: what a dry run plans for."""
    samples, _ = checked_samples(
        data, prompt, limit, skip_unreadable=True, columns=columns, image_folder=image_folder
    )
    return [sample for sample in samples if _fault(sample) is None]


def _named_fault(sample: Sample, number: int) -> PhotoError | None:
    """A file's fault names the file. A photo inside a table, or a lost one, is known only by its sample."""
    if (fault := _fault(sample)) is None or not sample.image_list or file_names(sample.image_list):
        return fault
    name = f"Sample {number}" if sample.id is None else f"Sample {number} (id {sample.id})"
    return type(fault)(f"{name}: {fault}")


def _fault(sample: Sample) -> PhotoError | None:
    sources = list(sample.image_list)
    parts = media_parts(sample.prompt) if isinstance(sample.prompt, list) else []
    for part in parts:
        source = next((part[key] for key in (part["type"], "path", "url") if part.get(key) is not None), None)
        if source is not None:
            wrap = part["type"] == "video" and not isinstance(source, Video)
            sources.append(Video(source, part.get("num_frames")) if wrap else source)
    try:
        for source in sources:
            if is_video(source):
                as_video(source).check()
            else:
                check_photo(source)
    except PhotoError as error:
        return error
    return None


def _refuse(faults: list[PhotoError], total: int) -> None:
    if faults and total == 1:
        raise faults[0]
    if faults:
        is_elsewhere = len(faults) == total and str(faults[0]).startswith("No such")
        hint = " If they are in another folder, give image_folder= (--image-folder)." if is_elsewhere else ""
        kind = type(faults[0]) if len({*map(type, faults)}) == 1 else PhotoError
        raise kind(
            f"{len(faults):,} of {total:,} samples can't be read:{first_few([*dict.fromkeys(map(str, faults))])}"
            f"\nMend them, or skip them with skip_unreadable=True (--skip-unreadable).{hint}"
        )
