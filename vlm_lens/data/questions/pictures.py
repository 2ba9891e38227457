"""A record's photos and videos: paths, bytes, base64, image ids, and references to other rows."""

from __future__ import annotations

import base64
import binascii
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_lens.data import photos, video
from vlm_lens.data.paths import is_stray, locate
from vlm_lens.data.photos import MissingPhoto
from vlm_lens.data.questions.conversations import Prompt, media_parts, replace_mark, rewrite_question
from vlm_lens.data.questions.fields import (
    METADATA,
    Record,
    as_list,
    is_blank,
    parse_nested,
    plain,
    way_out,
    whole,
    words_of,
)
from vlm_lens.data.video import Video
from vlm_lens.errors import InputError

_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]+={0,2}")
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR", "SUkqA", "TU0AK")  # JPEG, PNG, GIF, WebP, TIFF
_LONGEST_NAME = 255
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_NUMBERED_MARK = re.compile(r"<image[ _](\d+)>")
_PICTURE_NAME = re.compile(r"(image|img|photo|picture|pic|video|frame)s?(path|name|file|url|id)?s?\d*")
_SOURCE_KEYS = ("image", "video", "path", "url")  # of a message's part
_TEXT_ALONE = "For a question with no photo, set 'images' to []."


class Pictures:
    """Finds the pictures of one data set's records.

    Args:
        folder: Where paths start and image ids are looked for. None is the working folder, for paths only.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._rows: dict[str, list[Any]] = defaultdict(list)  # the rows' photo cells, by their "index"
        self._shared: dict[str, Any] = {}  # those that other rows refer to, decoded once

    def index_rows(self, records: Iterable[Record]) -> None:
        """Note each row's photo, since other rows may give its index in place of a copy."""
        for record in records:
            cell = record.get("image")
            index = _as_id(record.get("index"))
            if index and not is_blank(cell) and not _as_id(cell).isdecimal():
                self._rows[index].append(cell)

    def read(self, record: Record, prompt: Prompt | None) -> tuple[Any, Prompt | None]:
        """The sample's `images`, and its prompt with a mark wherever the record places a picture."""
        parts = media_parts(prompt)
        images = self._named_photos(record)
        if videos := self._videos(record):
            if prompt is not None and not as_list(images) and "conversations" in record:
                prompt = replace_mark(prompt, "<image>", "<video>")  # LLaVA marks videos as images
            return [*as_list(images), *videos], prompt
        if as_list(images):
            return images, prompt
        if numbered := self._numbered_photos(record):
            return _place_numbered(numbered, prompt)
        if any(part.get(key) is not None for part in parts for key in _SOURCE_KEYS):
            return None, prompt
        if images is None and record.get("image_id") is not None:
            return self._find_by_id(record.get("image_id"), record.spelling("image_id")), prompt
        return self._no_picture(record, is_declared=images is not None), prompt

    def locate_parts(self, messages: Prompt) -> None:
        """Find the pictures that chat messages name, in place."""
        for part in media_parts(messages):
            part.update({key: self.locate(part[key]) for key in _SOURCE_KEYS if key in part})

    def locate(self, source: Any) -> Any:
        """What `load_photo` or `Video` takes, for one cell or a list of them."""
        source = plain(source)
        if isinstance(source, list | tuple):
            return [self.locate(item) for item in source]
        if isinstance(source, Mapping) and source.keys() & {"bytes", "path"}:  # an undecoded image
            return self.locate(source.get("bytes") or source.get("path"))
        if is_blank(source):
            return MissingPhoto("One of a record's photos is empty. Fill it in or remove it.")
        if isinstance(source, str) and is_base64(source):
            return _decode(source)
        if isinstance(source, str | os.PathLike) and self._folder is not None:
            name = os.fsdecode(source)
            return source if "://" in name or name.startswith(("~/", "data:")) else str(self._folder / name)
        return source

    def _named_photos(self, record: Record) -> Any:
        """Those under "image" or "images": one, a list, or None if the cells are empty."""
        one = parse_nested(record.take("image"))
        several = parse_nested(record.take("images"))
        if _is_empty(one):
            return None if _is_empty(several) else self.locate(several)
        if any(x is not one and not (isinstance(x, str) and x == one) for x in as_list(several)):
            raise InputError("A record has both 'image' and 'images', and they differ. Keep one.")
        return self._follow(one, record)

    def _follow(self, cell: Any, record: Record) -> Any:
        """A cell that is a number, and no file's name, is another row's index or else an image id."""
        name = _as_id(cell)
        if name in self._rows and name != _as_id(record.get("index")):
            return self._photo_of_row(name)
        if not name.isdecimal() or locate(self.locate(name)).is_file():
            return self.locate(cell)
        if "index" in record:
            return MissingPhoto(f"A record's photo is in the row with the index {name}, which has none.")
        return self._find_by_id(name, record.spelling("image"))

    def _photo_of_row(self, index: str) -> Any:
        if len(cells := self._rows[index]) > 1:
            raise InputError(
                f"A record's photo is in the row with the index {index}, but several rows have it."
            )
        if index not in self._shared:
            self._shared[index] = self.locate(parse_nested(cells[0]))
        return self._shared[index]

    def _numbered_photos(self, record: Record) -> dict[int, Any]:
        """Those in the columns image_1, image_2 and so on, as MMMU has them."""
        numbers = sorted(int(name[6:]) for name in record.names if re.fullmatch(r"image_\d+", name))
        cells = {number: parse_nested(record.take(f"image_{number}")) for number in numbers}
        return {number: self.locate(cell) for number, cell in cells.items() if not _is_empty(cell)}

    def _videos(self, record: Record) -> list[Video]:
        one = parse_nested(record.take("video"))
        several = parse_nested(record.take("videos"))
        sources = [self.locate(source) for source in (one, *as_list(several)) if not is_blank(source)]
        count = whole(record.get("num_frames"))
        if isinstance(count, str) and count.strip().isdecimal():
            count = int(count)
        return [source if isinstance(source, Video) else Video(source, count) for source in sources]

    def _no_picture(self, record: Record, is_declared: bool) -> MissingPhoto | None:
        """None if the record is meant as text alone. `is_declared` says that it has an empty list of photos."""
        for key, value in record.unknown().items():
            if _holds_picture(value) or (not is_declared and _names_picture(key, value)):
                raise InputError(
                    f"A record has no 'image', but its {key!r} could be the photo. If it is, give "
                    f"{way_out(key, 'image')}. If not, give {way_out(key, METADATA)}."
                )
        if is_declared:
            return None
        if empty := [name for name in record.names if name.startswith(("image", "video"))]:
            return MissingPhoto(
                f"A record's {record.spelling(empty[0])!r} is empty. Fill it in. {_TEXT_ALONE}"
            )
        if "messages" in record or "conversations" in record or isinstance(record.get("prompt"), list):
            return None
        raise InputError(
            f"A record has the fields {list(record.item)!r:.400} but no 'image', 'images', 'video' or "
            f"'messages'. Name the photo's field, as in {way_out('FIELD', 'image')}. {_TEXT_ALONE}"
        )

    def _find_by_id(self, image_id: Any, key: str) -> str | MissingPhoto:
        if self._folder is None:
            raise InputError(
                f"A record has an {key!r}. Give its photos' folder as image_folder= (--image-folder)."
            )
        name = _as_id(image_id)
        found = self._files_by_id.get(name) or self._files_by_id.get(name.lstrip("0") or "0", [])
        if len(found) > 1:
            raise InputError(
                f"The {key!r} {name} fits both {found[0]} and {found[1]} in {self._folder}. Keep one."
            )
        if not found:
            return MissingPhoto(
                f"No photo in {self._folder} has the {key!r} {name:.60}. Give its folder as image_folder= "
                "(--image-folder)."
            )
        return str(self._folder / found[0])

    @cached_property
    def _files_by_id(self) -> dict[str, list[str]]:
        """The folder's photos by name, by stem, and by the number that ends COCO_val2014_000000000042.jpg."""
        files = defaultdict(list)
        for path in sorted(locate(self._folder or "").iterdir()):
            if path.suffix.lower() in photos.SUFFIXES and not is_stray(path.name):
                number = re.fullmatch(r"(?:.*_(?=\d{6}))?0*(\d+)", path.stem)
                for key in {path.name, path.stem, *(number.groups() if number else ())}:
                    files[key].append(path.name)
        return files


def is_base64(text: str) -> bool:
    """A path has a dot, or else is short, and doesn't start as an encoded image does."""
    if _DATA_URL.match(text):
        return True
    return (len(text) > _LONGEST_NAME or text.startswith(_BASE64_STARTS)) and bool(
        _BASE64.fullmatch(text.strip())
    )


def _decode(text: str) -> bytes | MissingPhoto:
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==", altchars="-_")
    except (binascii.Error, ValueError):
        return MissingPhoto(
            "A photo's base64 is damaged or cut short, as spreadsheets cut long cells. Replace it."
        )


def _is_empty(cell: Any) -> bool:
    return is_blank(cell) or (isinstance(cell, Mapping) and all(map(is_blank, cell.values())))


def _as_id(value: Any) -> str:
    """Empty for what is too long to be one, such as a photo's base64."""
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_NAME)
    return str(whole(value)).strip().removesuffix(".0") if is_short else ""


def _place_numbered(numbered: dict[int, Any], prompt: Prompt | None) -> tuple[list[Any], Prompt | None]:
    """Each photo goes where the question says <image 1>, and those that it doesn't name go first."""
    order = list(numbered)

    def place(question: str) -> str:
        named = [int(number) for number in _NUMBERED_MARK.findall(question)]
        if not named:
            return question
        unnamed = [number for number in numbered if number not in named]
        order[:] = [*unnamed, *named]
        return "<image>" * len(unnamed) + _NUMBERED_MARK.sub("<image>", question)

    prompt = None if prompt is None else rewrite_question(prompt, place)
    lost = "The question names <image {0}>, but the record's 'image_{0}' is empty. Fill it in."
    return [numbered.get(number, MissingPhoto(lost.format(number))) for number in order], prompt


def _holds_picture(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_picture, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str | os.PathLike):
        name = os.fsdecode(value)
        suffix = Path(name.partition("?")[0]).suffix.lower()
        return suffix in {*photos.SUFFIXES, *photos.FOREIGN, *video.SUFFIXES} or is_base64(name)
    return isinstance(value, Image.Image | Video | bytes | bytearray) or getattr(value, "ndim", 0) > 1


def _names_picture(key: object, value: Any) -> bool:
    is_flag = isinstance(value, bool)  # such as has_image
    return not is_blank(value) and not is_flag and any(map(_PICTURE_NAME.fullmatch, words_of(key)))
