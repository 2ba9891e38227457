"""Arrays and tensors as 8-bit pixels. Where their layout or scale could be read two ways, they are refused."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_lens.data.images import check_size
from vlm_lens.errors import PhotoError

_ROUNDING = 0.01  # how far arithmetic in half precision may leave 0 to 1
_DARKEST = (
    8  # fractions that stay below this are likelier 0 to 1 with overshoot, or normalised, than 0 to 255
)


def from_array(source: Any) -> Image.Image:
    name = f"An array of shape {tuple(source.shape)}"
    while len(source.shape) > 3 and source.shape[0] == 1:
        source = source[0]
    axis = check_layout(tuple(source.shape), name)
    pixels = to_bytes(source, name)
    if axis is not None:
        pixels = np.moveaxis(pixels, axis, -1)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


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


def to_bytes(source: Any, name: object) -> NDArray[np.uint8]:
    """From integers up to 255, 16-bit integers, or floats from 0 to 1 or from 0 to 255."""
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    pixels = np.asarray(source)
    if pixels.dtype.kind not in "buif":
        raise PhotoError(f"{name} holds {pixels.dtype}, not pixel values. Give several photos as a list.")
    if pixels.dtype == np.uint8:
        return pixels
    white = _white(pixels, name)
    scaled: NDArray[np.float32] = pixels.astype(np.float32) * np.float32(255 / white)
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _white(pixels: NDArray[Any], name: object) -> int:
    low, high, kind = float(pixels.min()), float(pixels.max()), pixels.dtype.kind
    values = f"{name} has values from {low:.4g} to {high:.4g}"
    if (kind, pixels.dtype.itemsize) == ("u", 2):
        if 0 < high <= 255:
            raise PhotoError(f"{values}, which is black in 16 bits. If 255 is white, convert it to 8 bits.")
        if 255 < high < 4096:
            warnings.warn(f"{values}. White is 65535 in 16 bits: scale a 10- or 12-bit photo.", stacklevel=2)
        return 65535
    if kind in "fb" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low > -0.5 and high < 255.5 and (high >= _DARKEST or not (pixels % 1).any()):
        return 255
    raise PhotoError(
        f"{values}, so its scale can't be told. Give 0 to 255, uint16, or floats clipped to 0 to 1, before "
        "any normalisation."
    )
