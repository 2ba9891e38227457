"""Small copies of photos, kept with a result so that it can draw itself anywhere."""

from __future__ import annotations

import base64
import io
from typing import TypedDict

from PIL import Image

PREFIX = "data:image/jpeg;base64,"


class Preview(TypedDict):
    width: int  # of the original, which boxes refer to
    height: int
    uri: str


def preview(photo: Image.Image, longest: int = 640) -> Preview:
    small, buffer = photo.copy(), io.BytesIO()
    small.thumbnail((longest, longest))
    small.save(buffer, "JPEG", quality=85)
    return {
        "width": photo.width,
        "height": photo.height,
        "uri": PREFIX + base64.b64encode(buffer.getvalue()).decode(),
    }


def open_preview(photo: Preview) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(photo["uri"].removeprefix(PREFIX))))
