"""Small copies of photos, kept with a result so that it can draw itself anywhere."""

import base64
import io
import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from PIL import Image

from vlm_lens import limits
from vlm_lens.errors import FileFormatError

PREFIX = "data:image/jpeg;base64,"


class Preview(TypedDict):
    width: int  # of the original, which boxes refer to
    height: int
    uri: str
    frames: NotRequired[list[str]]  # of a video, each frame's uri


def preview(photo: Image.Image, longest: int = 640, frames: Sequence[Image.Image] = ()) -> Preview:
    """With `frames`, of a video that begins with `photo`. Many frames are smaller, to fit the same room."""
    small = Preview(width=photo.width, height=photo.height, uri=_uri(photo, longest))
    if frames:
        side = min(longest, max(int(2 * longest / math.sqrt(len(frames))), 32))
        small["frames"] = [_uri(frame, side) for frame in frames]
    return small


def frame_of(photo: Preview, frame: int) -> Preview | None:
    """One frame of a video, or for -1 the photo. Older results kept only the first frame."""
    if frame < len(frames := photo.get("frames", [photo["uri"]])):
        return Preview(width=photo["width"], height=photo["height"], uri=frames[max(frame, 0)])
    return None


def _uri(photo: Image.Image, longest: int) -> str:
    small = photo.copy()
    small.thumbnail((longest, longest))
    buffer = io.BytesIO()
    small.save(buffer, "JPEG", quality=85)
    return PREFIX + base64.b64encode(buffer.getvalue()).decode()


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
