"""Question files: records in the layouts that benchmarks use, each read as the fields of a `Sample`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_lens.data.questions.asking import read_question
from vlm_lens.data.questions.conversations import Prompt
from vlm_lens.data.questions.fields import METADATA, Columns, Record, as_list, as_text, way_out, whole
from vlm_lens.data.questions.pictures import Pictures
from vlm_lens.data.questions.tables import refuse_columns
from vlm_lens.data.video import Video
from vlm_lens.errors import InputError

_PIXEL_SETTINGS = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")


class RecordReader:
    """Reads the records of one data set.

    Args:
        prompt: The call's prompt, for records with no question.
        columns: From the user's names for fields to ours.
        folder: Where the photos' paths start.
    """

    def __init__(self, prompt: Prompt | None, columns: Columns, folder: Path | None) -> None:
        self.prompt = prompt
        self.columns = columns
        self.pictures = Pictures(folder)
        self.own_questions = 0

    def index_rows(self, items: Sequence[Any]) -> None:
        """Look over all the items first, if they are at hand."""
        self.pictures.index_rows(Record(item, self.columns) for item in items if isinstance(item, Mapping))

    def read(self, item: Mapping[Any, Any]) -> dict[str, Any]:
        """The arguments of `Sample`. The prompt is None if neither the record nor the call has one."""
        refuse_columns(item, is_all_data=False)
        record = Record(item, self.columns)
        asked = read_question(record, self.prompt)
        if asked.is_own and asked.prompt is not None:
            self.own_questions += 1
            self.pictures.locate_parts(asked.prompt)
        images, prompt = self.pictures.read(record, asked.prompt)
        _refuse_settings(record, images)
        return {
            "images": images,
            "prompt": prompt,
            "answer": asked.answer,
            "id": _id(record, asked.is_own),
            "labels": record.take("labels"),
            "metadata": _metadata(record),
        }


def _refuse_settings(record: Record, images: Any) -> None:
    """Qwen's files set these for each record. Here they would pass as metadata, and change nothing."""
    has_video = any(isinstance(source, Video) for source in as_list(images))
    for key, value in record.unknown().items():
        if value is not None and key in (*_PIXEL_SETTINGS, *(["fps"] if has_video else [])):
            how = "'num_frames'" if key == "fps" else "vl.load(..., processor_kwargs=...)"
            raise InputError(
                f"A record's {key!r} can't be applied as a setting: use {how} for that. If it only describes "
                f"the record, give {way_out(key, METADATA)}."
            )


def _id(record: Record, has_question: bool) -> str | None:
    names = [
        record.take_label("id"),
        record.get("question_id"),
        record.get("index") if has_question else None,
    ]
    return next((as_text(whole(name), "id") for name in names if name is not None), None)


def _metadata(record: Record) -> dict[Any, Any]:
    extra = record.take(METADATA) or {}
    if not isinstance(extra, Mapping):
        raise InputError(
            f"A record's 'metadata' maps names to values, but got {extra!r:.80}. To keep it as it is, give "
            f"{way_out(record.spelling(METADATA), METADATA)}."
        )
    return {key: value for key, value in {**extra, **record.unread}.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Other image columns, say, would bloat remote jobs."""
    if isinstance(value, dict):
        return not isinstance(value.get("bytes"), bytes)
    return value is None or isinstance(value, str | int | float | list | tuple) or hasattr(value, "shape")
