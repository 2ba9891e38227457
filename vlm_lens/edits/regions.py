"""Makes selections of what users hold: boxes, masks, labels and detections."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_lens.data.photos import load_photo, pixel_hash
from vlm_lens.edits.on_server.selections import (
    Box,
    ByPhoto,
    Fixed,
    Label,
    Masked,
    Numbered,
    RandomLike,
    Selection,
)
from vlm_lens.errors import InputError


def box(
    x0: float, y0: float, x1: float, y1: float, *, cover: float = 0.5, image: int | None = None
) -> Selection:
    """The tokens with at least the share `cover` of their area in this box, which is in the photo's pixels.

    `image` says which of a prompt's several photos. In a video, the box holds for every frame.
    """
    corners = [float(x) for x in (x0, y0, x1, y1)]
    if not all(map(math.isfinite, corners)) or x1 <= x0 or y1 <= y0:
        raise InputError(f"A box is x0, y0, x1, y1, from its top left to its bottom right, not {corners}.")
    return Box(corners, cover, image)


def mask(pixels: Any, *, cover: float = 0.5, image: int | None = None) -> Selection:
    """As `box`, for a mask of the photo's size: an array, image or file that is 0 or black outside."""
    if isinstance(pixels, str | os.PathLike):
        load_photo(pixels)  # for its errors and limits
        with Image.open(Path(pixels).expanduser()) as file:
            return mask(file, cover=cover, image=image)
    if isinstance(pixels, Image.Image):
        pixels = _plane(pixels)
    values = np.asarray(pixels.detach().cpu().float() if isinstance(pixels, torch.Tensor) else pixels)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise InputError(f"A mask is numbers of shape [height, width], not {values.dtype} {[*values.shape]}.")
    if len(np.unique(values[values != 0])) > 1 or not (values >= 0).all():
        raise InputError("A mask has one value inside and 0 outside. Choose first, as in mask(labels == 3).")
    name = f"mask({np.count_nonzero(values)} pixels)"
    return Masked(name, Fixed(torch.from_numpy(values != 0)), cover, image)


def concept(name: str | None = None, *, cover: float = 0.5, image: int | None = None) -> Selection:
    """As `mask`, for each sample's own `labels[name]`. Without a name, its metadata's "concept" gives one."""
    if not isinstance(name, str | None) or name == "":
        raise InputError(f"A concept is named by text, not {name!r:.80}.")
    return Masked(f"concept({name!r})", Label(name), cover, image)


def fired(detections: Any, concept: str, *, cover: float = 0.5, image: int | None = None) -> Selection:
    """Where a concept's detector fires. `detections` is `study.apply(model, photo)`, or a list for many photos."""
    several = list(detections) if isinstance(detections, Iterable) else [detections]
    if not several or not all(hasattr(one, "margins") for one in several):
        raise InputError("fired takes a study's detections: fired(study.apply(model, photo), 'pizza').")
    masks = {pixel_hash(one.photo): torch.from_numpy(one.mask(concept)) for one in several}
    chosen = Masked(f"fired({concept!r})", ByPhoto(masks), cover, image)
    chosen.hint = "The detector may not fire on this photo."
    return chosen


def patches(numbers: int | Iterable[int]) -> Selection:
    """Visual tokens by number, as along a sweep's "patch" axis. In the tower, the patches that fall in them."""
    given: Any = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    listed: list[Any] = [given] if isinstance(given, Real) else list(given)
    if not listed or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in listed
    ):
        raise InputError(f"patches takes at least one whole number from 0, not {numbers!r:.80}.")
    return Numbered(sorted({int(n) for n in listed}))


def random_like(where: Selection, seed: int = 0, *, others: bool = True) -> Selection:
    """A control: as many tokens as `where` has in each photo, frame and thumbnail, drawn from the others there.

    The draw is the same in every layer and under every prompt. In the tower it takes whole visual tokens' patches.
    """
    return RandomLike(as_selection(where), seed, others)


def as_selection(where: Any) -> Selection:
    """None is every visual token."""
    if not isinstance(where, Selection | None):
        raise InputError(
            f"`where` takes vl.edits.box(...), mask, concept, fired, patches or random_like, not {where!r:.60}."
        )
    return where or Selection()


def _plane(image: Image.Image) -> np.ndarray:
    """Palette indices, grey levels or colours as one number a pixel; 0 where it is transparent."""
    if len(image.getbands()) == 1:
        return np.asarray(image)
    colours = np.asarray(image.convert("RGBA")).astype(np.int64)
    if not (shown := colours[..., 3] > 0).all():
        return np.asarray(shown if not colours[shown][:, :3].any() else shown * colours[..., :3].sum(-1))
    return np.asarray(colours[..., :3] @ [65536, 256, 1])
