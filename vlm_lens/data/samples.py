"""A sample is one conversation with its photos. Any kind of data set becomes a stream of them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlm_lens.data.paths import locate, printable
from vlm_lens.data.questions.conversations import Prompt as Prompt
from vlm_lens.data.questions.fields import Columns as Columns
from vlm_lens.data.questions.fields import check_columns
from vlm_lens.data.questions.questions import SLOT, fill_template, is_template
from vlm_lens.data.questions.reader import Reader
from vlm_lens.data.sources import InFolder, Source, open_source
from vlm_lens.data.video import Video
from vlm_lens.errors import InputError, caller_level

DEFAULT_PROMPT = "Describe the image."
Answer = str | Sequence[int] | Sequence[str | Sequence[int]]  # text, token ids, or several spellings
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Sample:
    """What the model is shown once. Photos stay unread until the sample is prepared.

    `images` is a photo, a video file or `Video`, or a list of photos or of videos.
    `prompt` is text, in which `<image>` may mark where each photo goes, or chat messages in transformers'
    format. `answer` forces the reply, and is text, token ids or a list of spellings. `metadata` and `labels`
    reach probes through `ctx`.
    """

    images: Any = None
    prompt: Prompt | None = None
    answer: Answer | None = None
    id: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None

    @property
    def image_list(self) -> list[Any]:
        if self.images is None:
            return []
        return list(self.images) if isinstance(self.images, list | tuple) else [self.images]


def read_samples(
    data: Any,
    prompt: Prompt | None = None,
    *,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> list[Sample]:
    """Read a question file, or any other data that `probe` takes, to inspect, filter or change its samples.

    Args:
        data: A JSON, JSON Lines, CSV, TSV or Parquet file, a folder, a table, a data set or a list.
        prompt: For the samples with no question. If it holds `{question}`, each question goes there.
        columns: From your names for fields to the ones that are read, such as `{"problem": "prompt"}`.
        image_folder: Where the photos' paths start and image ids are looked for. By default, beside the file.

    Returns:
        The samples in order. One that has no question, when no `prompt` is given, has the prompt None.

    Raises:
        InputError: If a record can't be read, or has two readings. The message names the record.
    """
    return list(_read(data, prompt, columns, image_folder)[0])


def as_samples(
    data: Any,
    prompt: Prompt | None = None,
    *,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> tuple[Iterator[Sample], int | None]:
    """Samples, read lazily, and their number if it is known. `prompt` serves those without their own."""
    return stream_samples(data, prompt, columns, image_folder)[:2]


def stream_samples(
    data: Any, prompt: Prompt | None, columns: Columns | None, image_folder: Folder | None
) -> tuple[Iterator[Sample], int | None, bool]:
    """The same, and whether they are all listed in memory, so that going through them costs nothing."""
    samples, source = _read(data, prompt, columns, image_folder)
    return map(_with_default_prompt, samples), source.total, isinstance(source.items, list | tuple)


def sample_name(sample: Sample) -> str:
    """Its id, or else its files' paths, or else "". Never its place, so that order changes nothing."""
    return sample.id if sample.id is not None else file_names(sample.image_list)


def file_names(sources: list[Any]) -> str:
    """Their paths, if all are files."""
    files = [source.source if isinstance(source, Video) else source for source in sources]
    return "+".join(map(printable, files)) if all(isinstance(f, str | os.PathLike) for f in files) else ""


def _read(
    data: Any, prompt: Prompt | None, columns: Columns | None, image_folder: Folder | None
) -> tuple[Iterator[Sample], Source]:
    columns = check_columns(columns)
    folder = None if image_folder is None else _existing_folder(image_folder)
    source = open_source(data, columns)
    reader = Reader(prompt, columns, folder or (source.file.parent if source.file else None))
    if isinstance(source.items, list | tuple):
        reader.survey(source.items, source.is_table)
    samples = _samples(source, reader, has_image_folder=folder is not None)
    # A file is read at once, so that a bad last line doesn't end a long run.
    return samples if source.file is None else iter(list(samples)), source


def _existing_folder(image_folder: Folder) -> Path:
    if not (folder := locate(image_folder)).is_dir():
        raise InputError(f"No such folder: {image_folder}. Check image_folder= (--image-folder).")
    return folder


def _samples(source: Source, reader: Reader, has_image_folder: bool) -> Iterator[Sample]:
    count = 0
    for count, item in enumerate(source.items, 1):
        reader.check_columns([item])
        if has_image_folder and isinstance(item, Sample | InFolder):
            raise InputError(
                "image_folder= is for records and lists of paths, not for a folder or vl.Samples."
            )
        try:
            sample = _with_prompt(_as_sample(item, reader), reader.prompt)
        except InputError as error:
            raise type(error)(f"{source.place(count - 1)}: {error}") from None
        yield sample
    if reader.prompt is not None and not is_template(reader.prompt) and 0 < count == reader.own_questions:
        warnings.warn(
            "Every record is asked its own question, so the prompt is unused. To add words to each question, "
            f"write {SLOT} in the prompt.",
            stacklevel=caller_level(),
        )


def _as_sample(item: Any, reader: Reader) -> Sample:
    if isinstance(item, Sample):
        return item
    if isinstance(item, InFolder):
        return Sample(item.path, id=item.name.as_posix(), metadata={"folder": item.name.parent.as_posix()})
    if isinstance(item, Mapping):
        return Sample(**reader.read(item))
    return Sample(None if item is None else reader.pictures.locate(item))


def _with_prompt(sample: Sample, prompt: Prompt | None) -> Sample:
    if not (isinstance(prompt, str) and is_template(prompt)):
        return sample if sample.prompt is not None else replace(sample, prompt=prompt)
    if sample.prompt is None:
        raise InputError(f"The prompt holds {SLOT}, but a sample has no question to put there. Remove it.")
    return replace(sample, prompt=fill_template(prompt, sample.prompt))


def _with_default_prompt(sample: Sample) -> Sample:
    return sample if sample.prompt is not None else replace(sample, prompt=DEFAULT_PROMPT)
