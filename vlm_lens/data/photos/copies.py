"""Telling that one photo is a resized or recompressed copy of another.

A photo's signature is a thumbnail in grey, which shows its pattern, and a coarser one in colour. Hashes that keep
only the signs of frequencies lose smooth pictures to the noise of compression, and can't see a change of colour.
benchmarks/copies.py measures the rule.
"""

from __future__ import annotations

import base64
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


def signature(photo: Image.Image) -> str:
    """An RGB photo's two thumbnails in base64, or "" if it has no pattern. Transports store these."""
    small = photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    grey = small.convert("L")
    if min(photo.size) < MIN_SIDE or np.asarray(grey).std() < MIN_CONTRAST:
        return ""
    return base64.b64encode(grey.tobytes() + small.reduce(SIDE // COLOUR_SIDE).tobytes()).decode()


def find_copies(signatures: Sequence[str], originals: Sequence[str]) -> dict[int, int]:
    """For the index of each signature that is a copy's, the index of the most similar original."""
    from scipy.spatial import KDTree

    known = [index for index, original in enumerate(originals) if original]
    if not known:
        return {}
    patterns, colours = _unpack([originals[index] for index in known])
    # Two patterns are at least as far apart as their outlines, so a tree of those rules out most pairs unseen.
    tree = KDTree(_outlines(patterns))
    reach = math.sqrt(2 * (1 - MIN_CORRELATION))
    found = {}
    for index, candidate in enumerate(signatures):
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


def _unpack(signatures: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """A row for each: its grey thumbnail, centred and of length 1, and its colours."""
    content = b"".join(map(base64.b64decode, signatures))
    values = np.frombuffer(content, np.uint8).reshape(len(signatures), -1).astype(np.float32)
    patterns, colours = np.split(values, [SIDE**2], axis=1)
    patterns = patterns - patterns.mean(1, keepdims=True)
    return patterns / np.linalg.norm(patterns, axis=1, keepdims=True), colours
