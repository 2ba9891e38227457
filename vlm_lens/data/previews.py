"""Small copies of photos, kept with a result so that it can draw itself anywhere."""

from __future__ import annotations

import base64
import io
from typing import TypedDict

from PIL import Image

from vlm_lens import limits
from vlm_lens.errors import FileFormatError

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
    try:
        # Only as what we wrote: for some other formats Pillow starts another program.
        picture = Image.open(
            io.BytesIO(base64.b64decode(photo["uri"].removeprefix(PREFIX))), formats=["JPEG"]
        )
    except (OSError, ValueError, Image.DecompressionBombError):
        raise FileFormatError("A photo that this result holds is damaged. Run the probes again.") from None
    limits.check("pixels", picture.width * picture.height, "A photo that this result holds")
    return picture
