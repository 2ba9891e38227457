"""Telling that one photo is a resized or recompressed copy of another.

Within a data set, photos are compared by a thumbnail in grey, which shows the pattern, and a coarser one in colour.
These stay in memory. A transport, which people share, stores only a signature of 19 numbers for each photo.
benchmarks/copies.py measures both rules.
"""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 20  # of the grey thumbnail
COLOUR_SIDE = 4
MIN_CORRELATION = 0.993  # between a copy's grey thumbnail and the original's
MAX_COLOUR_CHANGE = 24  # in any channel of any cell, out of 255
# A photo with fewer pixels a side, or a thumbnail with a smaller standard deviation, has no pattern to know it by.
MIN_SIDE = 8
MIN_CONTRAST = 1
PROJECTIONS = 16
MAX_DISTANCE = 0.07  # between a copy's signature and the original's


def make_thumbnails(photo: Image.Image) -> bytes:
    """An RGB photo's two thumbnails, or nothing if it has no pattern. They show it, so never store them."""
    small = photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    grey = small.convert("L")
    if min(photo.size) < MIN_SIDE or np.asarray(grey).std() < MIN_CONTRAST:
        return b""
    return grey.tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()


def signature(photo: Image.Image) -> str:
    """What a transport stores to know copies of an RGB photo by, or "" if it has no pattern."""
    return sign_thumbnails(make_thumbnails(photo))


def sign_thumbnails(thumbnails: bytes) -> str:
    """Random projections of the pattern, which keep distances but not the picture, and the mean colour."""
    if not thumbnails:
        return ""
    (pattern,), (colours,) = _unpack([thumbnails])
    # From a hash, since a library's random numbers may change between releases.
    stream = hashlib.shake_256(b"vlm_lens").digest(PROJECTIONS * SIDE**2 // 8)
    signs = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(PROJECTIONS, -1) * 2.0 - 1
    values = [*signs @ pattern / math.sqrt(PROJECTIONS), *colours.reshape(-1, 3).mean(0) / 128]
    return base64.b64encode(np.array(values, "<f2").tobytes()).decode()


def find_signed_copies(signatures: Sequence[str], originals: Sequence[str]) -> set[int]:
    """The indices of the signatures that are close to an original's."""
    from scipy.spatial import KDTree

    known = [_decode(original) for original in originals if original]
    if not known:
        return set()
    tree = KDTree(np.stack(known))
    return {
        index
        for index, candidate in enumerate(signatures)
        if candidate and tree.query_ball_point(_decode(candidate), MAX_DISTANCE)
    }


def _decode(text: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float64)


def find_copies(thumbnails: Sequence[bytes], originals: Sequence[bytes]) -> dict[int, int]:
    """For the index of each photo's thumbnails that are a copy's, the index of the most similar original."""
    from scipy.spatial import KDTree

    known = [index for index, original in enumerate(originals) if original]
    if not known:
        return {}
    patterns, colours = _unpack([originals[index] for index in known])
    # Two patterns are at least as far apart as their outlines, so a tree of those rules out most pairs unseen.
    tree = KDTree(_outlines(patterns))
    reach = math.sqrt(2 * (1 - MIN_CORRELATION))
    found = {}
    for index, candidate in enumerate(thumbnails):
        if not candidate:
            continue
        pattern, colour = _unpack([candidate])
        near = np.array(tree.query_ball_point(_outlines(pattern)[0], reach), int)
        near = near[np.abs(colours[near] - colour).max(1) <= MAX_COLOUR_CHANGE]
        correlations = patterns[near] @ pattern[0]
        if len(near) and correlations.max() >= MIN_CORRELATION:
            found[index] = known[near[correlations.argmax()]]
    return found


def _outlines(patterns: NDArray[np.float32]) -> NDArray[np.float32]:
    """The lowest frequencies of each, in an orthonormal basis."""
    from scipy.fft import dctn

    spectra: NDArray[np.float32] = dctn(patterns.reshape(-1, SIDE, SIDE), axes=(1, 2), norm="ortho")
    return spectra[:, :4, :4].reshape(len(patterns), -1)


def _unpack(thumbnails: Sequence[bytes]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A row for each: its grey thumbnail, centred and of length 1, and its colours."""
    values = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1).astype(np.float32)
    patterns, colours = np.split(values, [SIDE**2], axis=1)
    patterns = patterns - patterns.mean(1, keepdims=True)
    return patterns / np.linalg.norm(patterns, axis=1, keepdims=True), colours
