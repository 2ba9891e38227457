"""The file that can stand for a photo on a server, and the recipe by which it becomes the model's pixels."""

from __future__ import annotations

import copy
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Prepared
from vlm_lens.data.photos import origin_of
from vlm_lens.data.photos.opening import opened, turn_of
from vlm_lens.remote.on_server.pixels import PhotoFile, Recipe
from vlm_lens.storage.files import to_json

JPEG = b"\xff\xd8"
PNG = b"\x89PNG\r\n\x1a\n"
# Comments and applications' segments, but for JFIF's and Adobe's, which say how colours are stored.
JPEG_NOTES = {*range(0xE1, 0xEE), 0xEF, 0xFE}
JPEG_END = 0xD9
# A marker. Within compressed pixels, 0xff is followed only by 0 or a restart code.
JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
PNG_PIXELS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")


def file_of(photo: Image.Image) -> PhotoFile | None:
    """The JPEG or PNG that it was read from, if decoding and turning that gives these very pixels.

    The file's metadata is left out, as it may say where and by whom the photo was taken.
    """
    try:
        if not (data := _read(origin_of(photo))):
            return None
        with opened(io.BytesIO(data), "A photo") as image:
            parts = _jpeg_parts(data) if data.startswith(JPEG) else _png_parts(data)
            file = PhotoFile(b"".join(parts), turn_of(image) or (0, 0))
            decoded = file.decode()
    except (OSError, ValueError):  # it has gone or changed since, and we still have its pixels
        return None
    return file if (decoded.size, decoded.tobytes()) == (photo.size, photo.tobytes()) else None


def _read(origin: Path | bytes | None) -> bytes:
    """Empty for another format."""
    if not isinstance(origin, Path):
        return origin if origin and origin.startswith((JPEG, PNG)) else b""
    if not origin.is_file():  # a pipe would keep us waiting
        return b""
    with origin.open("rb") as file:
        head = file.read(len(PNG))
        return head + file.read() if head.startswith((JPEG, PNG)) else b""


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    """Up to the end of the first picture, after which phones put depth maps and videos."""
    kept = 0
    place = len(JPEG)
    while (marker := JPEG_MARKER.search(data, place)) and marker[0][1] != JPEG_END:
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0][1] in JPEG_NOTES:
            yield data[kept : marker.start()]
            kept = place
    yield data[kept : marker.end() if marker else None]


def _png_parts(data: bytes) -> Iterator[bytes]:
    yield PNG
    place = len(PNG)
    kind = b""
    while place < len(data) and kind != b"IEND":
        end = place + 12 + int.from_bytes(data[place : place + 4])
        if (kind := data[place + 4 : place + 8]) in PNG_PIXELS:
            yield data[place:end]
        place = end


def find_recipe(adapter: Adapter, item: Prepared) -> Recipe | None:
    """From watching the adapter encode a sample. None if its image processor isn't one that servers have."""
    processor = adapter.processor.image_processor
    kind = type(processor)
    if not kind.__module__.startswith("transformers."):
        return None
    watched = copy.copy(adapter)
    watched.processor = copy.copy(adapter.processor)
    watched.processor.image_processor = spy = _Spy(processor)
    try:
        watched.encode(item.text, item.photos)
        ((photos, options),) = spy.calls
        settings = json.loads(processor.to_json_string())
        options = json.loads(to_json(options))
    except Exception:  # an adapter may use its processor in any way, and pixels always do
        return None
    return Recipe(kind.__module__, kind.__name__, settings, options, isinstance(photos[0], list | tuple))


class _Spy:
    """Stands in for an image processor, and notes how it is called."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.processor, name)

    def __call__(self, images: Any, **options: Any) -> Any:
        self.calls.append((images, options))
        return self.processor(images, **options)
