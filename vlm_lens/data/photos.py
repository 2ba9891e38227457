"""Photos in the forms that people hold them, as upright 8-bit RGB."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vlm_lens.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm"}


def load_photo(source: Any) -> Image.Image:
    """A path, file bytes, PIL image, array or tensor as RGB, turned as its EXIF tag says."""
    if isinstance(source, dict) and (source.get("bytes") or source.get("path")):  # datasets, undecoded
        source = source.get("bytes") or source["path"]
    if isinstance(source, str | os.PathLike | bytes):
        return _read(source)
    if isinstance(source, Image.Image):
        return _to_rgb(source)
    if hasattr(source, "shape"):
        return _to_rgb(_from_array(source))
    raise InputError(f"A photo is a path, PIL image or array, but got {type(source).__name__}.")


def find_photos(folder: Path) -> list[Path]:
    """Every photo under a folder, sorted. Hidden files and other kinds of file are passed over."""
    found = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not found:
        raise InputError(f"No photos under {folder}. Looked for {' '.join(sorted(SUFFIXES))}.")
    return found


def pixel_hash(photo: Image.Image) -> str:
    """Equal for equal pixels, whatever file they came from."""
    return hashlib.sha256(repr(photo.size).encode() + photo.tobytes()).hexdigest()


def _read(source: str | os.PathLike[str] | bytes) -> Image.Image:
    name = "The photo's bytes" if isinstance(source, bytes) else str(source)
    try:
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
        ) as file:
            return _to_rgb(file)
    except FileNotFoundError:
        hint = "Download it first: URLs aren't fetched." if "://" in name else "Check the path."
        raise InputError(f"No such photo: {name}. {hint}") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} can't be read as a photo ({error}). Replace or remove it.") from None


def _to_rgb(photo: Image.Image) -> Image.Image:
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I;16") or photo.mode in ("I", "F"):  # convert() would clip these at 255
        pixels = np.asarray(photo)
        photo = _from_array(pixels.astype(np.uint16) if photo.mode.startswith("I;16") else pixels)
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def _from_array(source: Any) -> Image.Image:
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    pixels = _channels_last(np.asarray(source))
    if pixels.dtype == np.uint16:
        pixels = pixels / 65535
    if pixels.dtype.kind in "fb" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels.astype(np.float32) * 255)
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise InputError(
            f"Pixel values run from {pixels.min():.3g} to {pixels.max():.3g}. Give 0 to 255, or floats from "
            "0 to 1, before any normalisation."
        )
    return Image.fromarray(np.rint(pixels).astype(np.uint8))


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2 and pixels.size:
        return pixels
    first, last = (pixels.ndim == 3 and pixels.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if first == last or not pixels.size:
        raise InputError(
            f"Can't tell the colour axis of an array of shape {pixels.shape}. Give one photo as "
            "[height, width, 3] or a PIL image, and several as a list."
        )
    pixels = np.moveaxis(pixels, 0, -1) if first else pixels
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels
