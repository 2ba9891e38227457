"""A sample is one conversation with its photos. Any kind of data set becomes a stream of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlm_lens.data import jsonl
from vlm_lens.data.photos import find_photos
from vlm_lens.data.video import Video, is_video
from vlm_lens.errors import InputError

DEFAULT_PROMPT = "Describe the image."
Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Sample:
    """What the model is shown once. Photos stay unread until the sample is prepared.

    `images` is a photo, a video file or `Video`, or a list of photos or of videos.
    `prompt` is text, in which `<image>` may mark where each photo goes, or chat messages in transformers'
    format. `answer` forces the reply. `metadata` and `labels` reach probes through `ctx`.
    """

    images: Any = None
    prompt: Prompt | None = None
    answer: str | None = None
    id: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None

    @property
    def image_list(self) -> list[Any]:
        if self.images is None:
            return []
        return list(self.images) if isinstance(self.images, list | tuple) else [self.images]


def as_samples(data: Any, prompt: Prompt | None = None) -> tuple[Iterator[Sample], int | None]:
    """Samples, read lazily, and their number if it is known. `prompt` serves those without their own."""
    items = _items(data)
    samples = (_with_prompt(_as_sample(item), prompt) for item in items)
    return samples, len(items) if isinstance(items, Sized) else None


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_dir():
            return [_in_folder(photo, path) for photo in _find_media(path)]
        if not path.exists():
            raise InputError(f"No such photo or folder: {data}. Check the path.")
        return _from_jsonl(path) if path.suffix.lower() in jsonl.SUFFIXES else [data]
    if isinstance(data, Mapping):
        if data and all(hasattr(split, "column_names") for split in data.values()):
            raise InputError(f"This data set has several splits. Choose one of {list(data)}.")
        if isinstance(data.get("image"), list) and all(isinstance(column, list) for column in data.values()):
            raise InputError(
                "These look like columns, as from dataset[:3], and would make one prompt of all the photos. Use "
                "limit= or dataset.select(...); for one prompt with several photos, name the field 'images'."
            )
        return [data]
    is_one_array = getattr(data, "ndim", 4) < 4 and not hasattr(data, "columns")
    if is_one_array or isinstance(data, bytes) or not isinstance(data, Iterable):
        return [data]
    table: Any = data
    if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas, whose empty cells are NaN
        return list(table.astype(object).where(table.notna(), None).to_dict("records"))
    return data


def _find_media(folder: Path) -> list[Path]:
    """A folder's photos, or if it has none, its videos."""
    try:
        return find_photos(folder)
    except InputError:
        if videos := sorted(path for path in folder.rglob("[!.]*") if is_video(path)):
            return videos
        raise


def _from_jsonl(path: Path) -> list[Sample]:
    """All at once, so that a bad last line doesn't end a long run."""
    samples = []
    for number, record in jsonl.read_records(path):
        try:
            samples.append(_as_sample(record))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not samples:
        raise InputError(f"{path} holds no records. Write one JSON object a line.")
    return samples


def _in_folder(photo: Path, folder: Path) -> Sample:
    name = photo.relative_to(folder)
    return Sample(photo, id=name.as_posix(), metadata={"folder": name.parent.as_posix()})


def _as_sample(item: Any) -> Sample:
    if isinstance(item, Sample):
        return item
    if not isinstance(item, Mapping):
        return Sample(item)
    fields = dict(item)
    images, prompt = _pop(fields, "image", "images"), _pop(fields, "messages", "prompt", "question")
    if videos := _videos(fields):
        images = [*Sample(images).image_list, *videos]
    # A photo under another key would otherwise be dropped in silence, and the prompt run alone.
    if not ({"image", "images"} & set(item) or videos or isinstance(prompt, list)):
        raise InputError(
            f"A record has the fields {list(item)} but no 'image', 'images', 'video' or 'messages'. Rename the "
            "photo's field, or set 'image' to None for a prompt with no photo."
        )
    if not isinstance(prompt, str | list | None):
        raise InputError(f"A prompt is text or a list of chat messages, but got {prompt!r:.80}.")
    answer, name, labels = _pop(fields, "answer"), _pop(fields, "id"), _pop(fields, "labels")
    if not isinstance(extra := _pop(fields, "metadata") or {}, Mapping):
        raise InputError(f"A record's 'metadata' maps names to values, but got {extra!r:.80}.")
    metadata = {**extra, **fields}
    plain = {key: value for key, value in metadata.items() if _is_plain(value)}
    return Sample(images, prompt, _text(answer), _text(name), plain, labels)


def _videos(fields: dict[str, Any]) -> list[Video]:
    one, several = _pop(fields, "video"), _pop(fields, "videos")
    sources = [*([] if one is None else [one]), *Sample(several).image_list]
    return [v if isinstance(v, Video) else Video(v, fields.get("num_frames")) for v in sources]


def _pop(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if (value := fields.pop(name, None)) is not None:
            return value
    return None


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"A record's 'answer' and 'id' are each one text, but got {value!r:.80}.")
    return None if value is None else str(value)


def _is_plain(value: Any) -> bool:
    """Other image columns, say, would bloat remote jobs."""
    return (
        value is None or isinstance(value, str | int | float | list | tuple | dict) or hasattr(value, "shape")
    )


def _with_prompt(sample: Sample, prompt: Prompt | None) -> Sample:
    if sample.prompt is not None:
        return sample
    return replace(sample, prompt=DEFAULT_PROMPT if prompt is None else prompt)
