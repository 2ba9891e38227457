"""Arrays and tensors as 8-bit pixels. Where their layout or scale could be read two ways, they are refused."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_lens.data.photos.opening import check_size
from vlm_lens.errors import PhotoError

_ROUNDING = 0.01  # how far arithmetic in half precision may leave 0 to 1
# Fractions that stay below this are likelier 0 to 1 with overshoot, or normalised, than 0 to 255.
_DARKEST = 8
# Cameras put 10, 12 or 14 bits into 16 without scaling them, so only a value from here on proves 16.
PAST_14_BITS = 2**14
_HOT_SHARE = 0.01  # of a sensor's values may be stuck at the top, and say nothing of its depth


def from_array(source: Any, bits: int | None = None) -> Image.Image:
    name = f"An array of shape {tuple(source.shape)}"
    while len(source.shape) > 3 and source.shape[0] == 1:
        source = source[0]
    axis = check_layout(tuple(source.shape), name)
    values = _as_numpy(source, name)
    return from_channels(values[..., None] if axis is None else np.moveaxis(values, axis, -1), name, bits)


def from_channels(values: NDArray[Any], name: object, bits: int | None = None) -> Image.Image:
    """From [height, width, channel] of grey or RGB, either of which may be followed by opacity."""
    if values.dtype != np.uint8:
        # Opacity is often 65535 whatever the colours' depth.
        deep_alpha = values.shape[2] in (2, 4) and (bits is not None or values.dtype.kind == "u")
        values = _scaled(values, _white(values[..., :-1] if deep_alpha else values, name, bits))
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def check_layout(shape: tuple[int, ...], name: str) -> int | None:
    """The colour axis of one photo, or None if it is grey."""
    axes = [axis for axis in (0, 2) if len(shape) == 3 and shape[axis] in (1, 3, 4)]
    if 0 in shape or not (len(shape) == 2 or len(axes) == 1):
        raise PhotoError(
            f"{name} isn't clearly one photo: its colour axis can't be told. Give one photo as "
            "[height, width, 3], [3, height, width] or a PIL image, and several as a list."
        )
    height, width = (size for axis, size in enumerate(shape) if axis not in axes)
    check_size(width, height, name)
    return axes[0] if axes else None


def to_bytes(source: Any, name: object, bits: int | None = None) -> NDArray[np.uint8]:
    """From integers up to 255 or of so many `bits`, 16-bit integers, or floats from 0 to 1 or from 0 to 255."""
    pixels = _as_numpy(source, name)
    return pixels if pixels.dtype == np.uint8 else _scaled(pixels, _white(pixels, name, bits))


def reaches(values: NDArray[Any], level: int) -> bool:
    """Whether more than a few hot pixels are this bright."""
    return bool((values >= level).mean() > _HOT_SHARE)


def _as_numpy(source: Any, name: object) -> NDArray[Any]:
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    pixels = np.asarray(source)
    if pixels.dtype.kind not in "buif":
        raise PhotoError(f"{name} holds {pixels.dtype}, not pixel values. Give several photos as a list.")
    return pixels


def _scaled(pixels: NDArray[Any], white: int) -> NDArray[np.uint8]:
    scaled: NDArray[np.float32] = pixels.astype(np.float32) * np.float32(255 / white)
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _white(pixels: NDArray[Any], name: object, bits: int | None) -> int:
    low = float(pixels.min())
    high = float(pixels.max())
    kind = pixels.dtype.kind
    values = f"{name} has values from {low:.6g} to {high:.6g}"
    if bits is not None and kind in "ui":
        if low < 0 or reaches(pixels, 2**bits):
            raise PhotoError(f"{values}, which {bits} bits can't hold. Give its true depth as bits=.")
        return (1 << bits) - 1
    if (kind, pixels.dtype.itemsize) == ("u", 2):
        # Widening 8 bits to 16 multiplies every value by 257.
        if not reaches(pixels, PAST_14_BITS) and (pixels % 257).any():
            raise PhotoError(
                f"{values}, and is {'black' if high < 256 else 'dark'} in 16 bits, so it may be a photo of "
                "8, 10, 12 or 14 bits. Say which, as in vl.data.load_photo(photo, bits=12), or save it in 8 bits."
            )
        return 65535
    if kind in "fb" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low > -0.5 and high < 255.5 and (high >= _DARKEST or not (pixels % 1).any()):
        return 255
    raise PhotoError(
        f"{values}, so its scale can't be told. Give 0 to 255, uint16, or floats clipped to 0 to 1, before "
        "any normalisation."
    )
