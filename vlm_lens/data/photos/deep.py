"""Image files of more than 8 bits a channel, as 8-bit pixels.

Pillow keeps only the high byte of 16-bit colour, inverts a min-is-white TIFF only up to 8 bits, and can't open
or garbles some other deep TIFFs.
"""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from vlm_lens.data.photos.arrays import PAST_14_BITS, from_channels, reaches, to_bytes
from vlm_lens.data.photos.opening import TURNS, check_size, naming_damage, opened, turned, upright
from vlm_lens.errors import PhotoError

# A TIFF's photometric interpretations.
MIN_IS_WHITE = 0
MIN_IS_BLACK = 1
RGB = 2


def in_eight_bits(image: Image.Image, name: object, bits: int | None) -> Image.Image:
    """Any image, upright and with at most 8 bits a channel. `bits` is its depth, if the user knows it."""
    if _is_garbled(image):
        return read_tiff(_require(_content(image), name), name, bits, image.tell())
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these at 255
        return _deep_grey(image, name, bits or _stated_bits(image))
    if has_deep_colour(image) and image.mode != "CMYK":
        return _deep_colour(image, name, bits or _stated_bits(image))
    return upright(image)


def has_deep_colour(image: Image.Image) -> bool:
    """Whether its file has several 16-bit channels. Only a TIFF still tells once it is decoded."""
    if len(image.getbands()) == 1:
        return False
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    in_layout = any(re.search(r";16[BLN]|65535\)", layout) for layout in layouts)
    return in_layout or 16 in _tags(image).get(Tag.BitsPerSample, ())


def is_min_is_white(image: Image.Image) -> bool:
    return bool(_tags(image).get(Tag.PhotometricInterpretation) == MIN_IS_WHITE)


def read_tiff(file: IO[bytes], name: object, bits: int | None, page: int | None = None) -> Image.Image:
    """A TIFF that Pillow can't read, upright and in 8 bits. Without `page`, it must have only one."""
    import tifffile

    file.seek(0)
    with naming_damage(name), tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
        if page is None and any(not other.keyframe.is_reduced for other in tiff.pages[1:]):
            raise PhotoError(f"{name} has {len(tiff.pages)} pages. Save each as a file.")
        chosen = tiff.pages[page or 0].aspage()
        check_size(chosen.imagewidth, chosen.imagelength, name)
        channels = {MIN_IS_WHITE: 1, MIN_IS_BLACK: 1, RGB: 3}.get(chosen.photometric)
        has_alpha = chosen.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)
        if channels is None or chosen.samplesperpixel != channels + has_alpha or "Z" in chosen.axes:
            raise PhotoError(
                f"{name} can't be read: its channels aren't plain grey or RGB. Export it as PNG."
            )
        values = chosen.asarray()
        values = np.moveaxis(values, 0, -1) if chosen.axes == "SYX" else np.atleast_3d(values)
        tags = {tag.code: tag.value for tag in chosen.tags.values()}
        photo = from_channels(values, name, bits or _tagged_bits(tags))
        if chosen.photometric == MIN_IS_WHITE:
            photo = Image.merge(photo.mode, [ImageOps.invert(photo.getchannel(0)), *photo.split()[1:]])
        return turned(photo, TURNS.get(tags.get(Tag.Orientation, 1)))


def _deep_grey(image: Image.Image, name: object, bits: int | None) -> Image.Image:
    values = np.asarray(upright(image))
    if image.format == "PPM" and image.mode == "I":  # Pillow's mode for 16-bit PGM
        values = values.astype(np.uint16)
    grey = to_bytes(values, name, bits)
    if is_min_is_white(image):
        grey = 255 - grey
    clear = image.info.get("transparency")
    return Image.fromarray(grey if clear is None else np.where(values == clear, np.uint8(255), grey))


def _deep_colour(image: Image.Image, name: object, bits: int | None) -> Image.Image:
    content = _content(image)  # before decoding closes the file
    photo = upright(image)
    is_bright = reaches(np.asarray(photo)[..., :3], PAST_14_BITS // 256 + 1)
    if bits == 16 or (bits is None and is_bright):
        return photo
    file = _require(content, name)
    if _is_in_planes(image):
        return read_tiff(file, name, bits, image.tell())
    high, low = (_one_byte(file, name, image.tell(), is_low) for is_low in (False, True))
    return from_channels(high.astype(np.uint16) << 8 | low, name, bits)


def _is_garbled(image: Any) -> bool:
    """Pillow takes uncompressed 16-bit planes for 8-bit ones, and swaps compressed big-endian floats twice."""
    if image.format != "TIFF":
        return False
    if image.info.get("compression") == "raw":
        return _is_in_planes(image) and has_deep_colour(image)
    return image.mode in ("I", "F") and image.tag_v2.prefix == b"MM"


def _is_in_planes(image: Image.Image) -> bool:
    return bool(_tags(image).get(Tag.PlanarConfiguration) == 2)


def _content(image: Any) -> bytes | None:
    """The bytes of its file, unless Pillow has decoded it and let the file go."""
    if image.fp is None or image.fp.closed:
        return None
    image.fp.seek(0)
    return bytes(image.fp.read())


def _require(content: bytes | None, name: object) -> IO[bytes]:
    if content is None:
        raise PhotoError(f"{name} has more than 8 bits, which Pillow has misread. Give its file instead.")
    return io.BytesIO(content)


def _one_byte(file: IO[bytes], name: object, page: int, is_low: bool) -> NDArray[np.uint8]:
    """The high or the low byte of each value. Told the wrong byte order, Pillow keeps the low one."""
    image: Any
    with opened(file, name) as image:
        image.seek(page)
        if image.tile[0].args == "LA;16B":  # it has no other byte order, but its four bytes pass for RGBA
            image.tile = [image.tile[0]._replace(args="RGBA")]
            return np.asarray(upright(image))[..., int(is_low) :: 2]
        if image.tile[0].codec_name == "ppm":
            image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
        if is_low:
            image.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in image.tile]
        return np.asarray(upright(image))


def _other_byte_order(layout: Any) -> Any:
    """A tile's arguments are a raw mode, such as "RGB;16B", or a tuple that starts with one."""
    if not isinstance(layout, str):
        return (_other_byte_order(layout[0]), *layout[1:])
    is_big = layout.endswith("B") or (layout.endswith("N") and sys.byteorder == "big")
    return layout[:-1] + ("L" if is_big else "B")


def _stated_bits(image: Image.Image) -> int | None:
    """The depth of the values that Pillow gives, where the file leaves no doubt of it."""
    tiles = getattr(image, "tile", ())
    if image.mode == "I" and tiles and tiles[0].codec_name == "ppm":
        return 16  # Pillow scales a PGM by the largest value in its header
    return _tagged_bits(_tags(image))


def _tagged_bits(tags: Mapping[int, Any]) -> int | None:
    stored = int(np.max(tags.get(Tag.BitsPerSample, 16)))
    if 8 < stored < 16:
        return stored
    # Many programs write 65535 here whatever the depth, and others the brightest value.
    largest = int(np.max(tags.get(Tag.MaxSampleValue, 0)))
    return next((bits for bits in (10, 12, 14) if largest == 2**bits - 1), None)


def _tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})
