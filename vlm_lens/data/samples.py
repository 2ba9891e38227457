"""A sample is one conversation with its photos. Any kind of data set becomes a stream of them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_lens.data import jsonl
from vlm_lens.data.paths import files_under, locate, printable
from vlm_lens.data.photos import find_photos, is_file
from vlm_lens.data.text import known_keys
from vlm_lens.data.video import Video, is_video
from vlm_lens.errors import InputError

DEFAULT_PROMPT = "Describe the image."
# Fields that hold the prompt in some data sets, and a caption or the like in others.
_MAYBE_PROMPTS = ("text", "instruction", "query", "conversations", "prompts", "questions")
_TABLES = {".csv", ".tsv", ".txt", ".xlsx", ".parquet"}
Prompt = str | list[dict[str, Any]]
Answer = str | Sequence[int] | Sequence[str | Sequence[int]]  # text, token ids, or several spellings
Columns = Mapping[str, str]  # from the user's name for a field to ours
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Sample:
    """What the model is shown once. Photos stay unread until the sample is prepared.

    `images` is a photo, a video file or `Video`, or a list of photos or of videos.
    `prompt` is text, in which `<image>` may mark where each photo goes, or chat messages in transformers'
    format. `answer` forces the reply. `metadata` and `labels` reach probes through `ctx`.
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


def as_samples(
    data: Any,
    prompt: Prompt | None = None,
    *,
    columns: Columns | None = None,
    image_folder: Folder | None = None,
) -> tuple[Iterator[Sample], int | None]:
    """Samples, read lazily, and their number if it is known. `prompt` serves those without their own."""
    return read_samples(data, prompt, columns, image_folder)[:2]


def read_samples(
    data: Any, prompt: Prompt | None, columns: Columns | None, image_folder: Folder | None
) -> tuple[Iterator[Sample], int | None, bool]:
    """The same, and whether they are all listed in memory, so that going through them costs nothing."""
    if columns or image_folder is not None:
        raise InputError("columns= and image_folder= aren't read yet. Rename the records' fields.")
    items = _items(data)
    total = len(items) if isinstance(items, Sized) else None
    return _samples(_rows(items), prompt), total, isinstance(items, list | tuple)


def sample_name(sample: Sample) -> str:
    """Its id, or else its files' paths, or else "". Never its place, so that order changes nothing."""
    return sample.id if sample.id is not None else file_names(sample.image_list)


def file_names(sources: list[Any]) -> str:
    """Their paths, if all are files."""
    files = [source.source if isinstance(source, Video) else source for source in sources]
    return "+".join(map(printable, files)) if all(isinstance(f, str | os.PathLike) for f in files) else ""


def _samples(items: Iterable[Any], prompt: Prompt | None) -> Iterator[Sample]:
    watch = prompt in (None, DEFAULT_PROMPT)
    for sample in map(_as_sample, items):
        unused = [key for key in sample.metadata if str(key).casefold() in _MAYBE_PROMPTS]
        if watch and unused and sample.prompt is None:
            watch = False
            warnings.warn(
                f"Samples with no 'prompt' field are asked {DEFAULT_PROMPT!r}. If their {unused[0]!r} is the "
                "prompt, rename it.",
                stacklevel=2,
            )
        yield _with_prompt(sample, prompt)


def _rows(items: Any) -> Iterator[Any]:
    """The datasets library decodes photos as it gives a row, so one damaged photo would end the stream."""
    if not (hasattr(items, "cast_column") and isinstance(items, Sized) and "image" in items.column_names):  # type: ignore[attr-defined]
        yield from items
        return
    table: Any = items
    for index in range(len(table)):
        try:
            row = table[index]
        except (OSError, SyntaxError, Image.DecompressionBombError):
            row = table.with_format("arrow")[index].to_pylist()[0]  # undecoded, for `prepare` to name
        yield row


def _items(data: Any) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        return _from_path(data)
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
    if is_one_array or is_file(data) or not isinstance(data, Iterable):
        return [data]
    table: Any = data
    if hasattr(data, "columns") and hasattr(data, "iloc"):  # pandas, whose empty cells are NaN
        return list(table.astype(object).where(table.notna(), None).to_dict("records"))
    return data


def _from_path(data: str | os.PathLike[str]) -> list[Any]:
    path = locate(data)
    if not os.fspath(data) or not os.path.exists(path):  # noqa: PTH110  (unlike Path's, it never raises)
        raise InputError(f"No such photo or folder: {data}. Check the path.")
    if path.is_dir():
        return [_in_folder(photo, path) for photo in _find_media(path)]
    if path.suffix.lower() in _TABLES:
        raise InputError(
            f"{path} isn't a photo, a folder or a .jsonl file. Save it as JSON Lines, or in Python give a "
            "pandas table with the columns 'image' and 'prompt'."
        )
    return _from_jsonl(path) if path.suffix.lower() in jsonl.SUFFIXES else [data]


def _find_media(folder: Path) -> list[Path]:
    """A folder's photos, or if it has none, its videos."""
    try:
        return find_photos(folder)
    except InputError:
        if videos := [path for path in files_under(folder) if is_video(path)]:
            return videos
        raise


def _from_jsonl(path: Path) -> list[Sample]:
    """All at once, so that a bad last line doesn't end a long run."""
    samples = []
    for place, record in jsonl.read_records(path):
        try:
            samples.append(_as_sample(record))
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    if not samples:
        raise InputError(f"{path} holds no records. Write one JSON object a line.")
    return samples


def _in_folder(photo: Path, folder: Path) -> Sample:
    name = Path(printable(photo.relative_to(folder)))
    return Sample(photo, id=name.as_posix(), metadata={"folder": name.parent.as_posix()})


def _as_sample(item: Any) -> Sample:
    if isinstance(item, Sample):
        return item
    if not isinstance(item, Mapping):
        return Sample(item)
    fields = jsonl.spelt(item)
    if unread := sorted({"prompt", "question", "answer"} & {*known_keys(fields, jsonl.FIELDS)} - {*fields}):
        warnings.warn(
            f"A record's field is read as the {unread[0]} only if it is spelt {unread[0]!r}, so it stays metadata.",
            stacklevel=2,
        )
    one, several = fields.get("image"), Sample(fields.get("images")).image_list
    if one is not None and any(x is not one and not (isinstance(x, str) and x == one) for x in several):
        raise InputError("A record has both 'image' and 'images', and they differ. Keep one.")
    named = {"image", "images"} & set(fields)
    images, prompt = _pop(fields, "image", "images"), _pop(fields, "messages", "prompt", "question")
    if videos := _videos(fields):
        images = [*Sample(images).image_list, *videos]
    # A photo under another key would otherwise be dropped in silence, and the prompt run alone.
    if not (named or videos or isinstance(prompt, list)):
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
    return Sample(images, prompt, _text(answer), _text(_whole(name)), plain, labels)


def _videos(fields: dict[str, Any]) -> list[Video]:
    one, several = _pop(fields, "video"), _pop(fields, "videos")
    sources = [*([] if one is None else [one]), *Sample(several).image_list]
    return [v if isinstance(v, Video) else Video(v, _count(fields.get("num_frames"))) for v in sources]


def _pop(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if (value := fields.pop(name, None)) is not None:
            return value
    return None


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"A record's 'answer' and 'id' are each one text, but got {value!r:.80}.")
    return None if value is None else str(value)


def _whole(value: Any) -> Any:
    """A table's column of whole numbers turns to floats if one cell is empty."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else _whole(value)


def _is_plain(value: Any) -> bool:
    """Other image columns, say, would bloat remote jobs."""
    return (
        value is None or isinstance(value, str | int | float | list | tuple | dict) or hasattr(value, "shape")
    )


def _with_prompt(sample: Sample, prompt: Prompt | None) -> Sample:
    if sample.prompt is not None:
        return sample
    return replace(sample, prompt=DEFAULT_PROMPT if prompt is None else prompt)
