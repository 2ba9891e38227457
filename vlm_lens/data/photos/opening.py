"""Opening image files: the limit on pixels, damage, and the EXIF orientation."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from vlm_lens import limits
from vlm_lens.errors import LimitError, PhotoError, VLMLensError

# What each EXIF orientation asks for: whether to mirror, then quarter turns anticlockwise.
Turn = tuple[int, int]
TURNS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}
_LOCK = threading.RLock()


class PixelLimitError(LimitError, PhotoError):
    """One picture is over `vl.limits.pixels`. It can be skipped, since a damaged header may claim any size."""


class UnusualTiffError(PhotoError):
    """A TIFF that Pillow can't open."""


def check_size(width: int, height: int, name: object) -> None:
    limits.check("pixels", width * height, f"{name} ({width}x{height})", PixelLimitError)


@contextmanager
def naming_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PixelLimitError(limits.refusal("pixels", "too many", name)) from None
    except (VLMLensError, MemoryError, Warning):
        raise
    except Exception as error:  # Pillow's decoders raise errors of nearly every type on a damaged file
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise PhotoError(f"{name} can't be read as an image ({reason}). Replace or remove it.") from None


@contextmanager
def opened(file: IO[bytes], name: object) -> Iterator[Image.Image]:
    """An image of which only the header is decoded yet. Damage found inside the block is named too.

    It takes a file and not a path, from which Pillow would map a sideways TIFF with the wrong width.
    """
    with naming_damage(name), ExitStack() as stack:
        image = _open(file, name)
        check_size(*image.size, name)
        if image.format in ("EPS", "WMF"):  # programs, which Pillow would hand to an interpreter
            raise PhotoError(f"{name} is a drawing in {image.format}, not a photo. Export it as PNG.")
        if image.width * image.height > (Image.MAX_IMAGE_PIXELS or limits.pixels):
            stack.enter_context(_our_limit())  # some formats check again as they decode
        yield image


def _open(file: IO[bytes], name: object) -> Image.Image:
    try:
        with _our_limit():
            return Image.open(file)
    except UnidentifiedImageError:
        if file.seekable() and file.seek(0) == 0 and file.read(4) in TiffImagePlugin.PREFIXES:
            raise UnusualTiffError(
                f"{name} can't be read: it is a damaged TIFF, or one of an unusual depth. Export it as PNG."
            ) from None
        raise


@contextmanager
def _our_limit() -> Iterator[None]:
    """Pillow's own limit is a global, and is below the size of some phones' photos."""
    with _LOCK:
        theirs = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = int(min(limits.value("pixels"), 2**62))
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def turn_of(image: Image.Image) -> Turn | None:
    """What its orientation tag asks for. Viewers show a photo with unreadable EXIF as stored."""
    if image.format == "PNG" and "exif" not in image.info:
        image.load()  # the tag may follow the pixels, and damage to those must not pass for a bad tag
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def upright_size(image: Image.Image) -> tuple[int, int]:
    turn = turn_of(image)
    # Pillow reports a TIFF's size as turned.
    swapped = ExifTags.Base.Orientation in getattr(image, "tag_v2", ())
    return (image.height, image.width) if turn and turn[1] % 2 and not swapped else image.size


def upright(image: Image.Image) -> Image.Image:
    """The decoded pixels as shown. `ImageOps.exif_transpose` also rewrites the EXIF, and fails on odd tags."""
    image.load()  # which turns a TIFF, and removes its tag
    return turned(image, turn_of(image))


def turned(image: Image.Image, turn: Turn | None) -> Image.Image:
    mirror, quarters = turn or (0, 0)
    if mirror:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.rotate(90 * quarters, expand=True) if quarters else image
