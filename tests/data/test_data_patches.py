"""Masks reduced to patches, against a pixel-by-pixel count."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_lens.data.patches import patch_labels
from vlm_lens.errors import InputError

MASK = np.array([[0, 0, 1, 1, 1], [0, -1, -1, 1, 2]])


def grid(width, height, columns, rows):
    """Edges rounded differently on their two sides, in float32."""
    y, x = torch.arange(rows * columns) // columns, torch.arange(rows * columns) % columns
    left, top = x * (width / columns), y * (height / rows)
    return torch.stack([left, top, left + width / columns, top + height / rows], 1)


def test_known_answer_and_options():
    boxes = [[-3, -1, 2, 9], [math.nan] * 4, [2, 0, 4, 2], [7, 0, 9, 2]]
    found = patch_labels(MASK, boxes, 4)
    assert found.labelled.tolist() == [[3, 0, 0, 0], [0] * 4, [0, 3, 0, 0], [0] * 4]
    assert found.area.tolist() == [4, 0, 4, 0]
    assert found.missed.tolist() == [0, 1, 1, 0]
    assert patch_labels(MASK, boxes, 4, drop_void=True).area.tolist() == [3, 0, 3, 0]
    assert patch_labels(MASK, boxes, 4, drop_unseen=True).missed.tolist() == [0] * 4
    assert patch_labels(MASK, torch.empty(0, 4), 4).missed.tolist() == [3, 4, 1, 0]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6), count=st.integers(1, 9))
def test_equals_a_count_of_each_pixel(seed, count):
    random = np.random.default_rng(seed)
    mask = random.integers(-1, 3, random.integers(1, 12, 2))
    start = random.integers(-12, 40, (count, 2)) / 4
    boxes = np.concatenate([start, start + random.integers(0, 30, (count, 2)) / 4], 1)
    boxes[random.random(count) < 0.2] = np.nan
    table = np.zeros((count + 1, 4), int)
    for (y, x), concept in np.ndenumerate(mask):
        holders = [
            ((x1 - x0) * (y1 - y0), box)
            for box, (x0, y0, x1, y1) in enumerate(boxes)
            if x0 <= x + 0.5 < x1 and y0 <= y + 0.5 < y1
        ]
        table[min(holders)[1] if holders else count, concept] += 1
    found = patch_labels(mask, boxes, 3)
    assert found.labelled.tolist() == table[:-1, :3].tolist()
    assert found.area.tolist() == table[:-1].sum(1).tolist()
    assert found.missed.tolist() == table[-1, :3].tolist()


@pytest.mark.parametrize(
    ("width", "height", "side"), [(640, 427, 64), (333, 501, 14), (501, 375, 54), (7, 5, 8)]
)
def test_adjoining_boxes_leave_no_pixel_out(width, height, side):
    found = patch_labels(np.zeros((height, width), np.uint8), grid(width, height, side, side), 1)
    assert found.area.sum() == width * height and found.missed.sum() == 0


def test_tiles_take_their_pixels_from_the_thumbnail():
    boxes = torch.cat([grid(60, 40, 2, 2), grid(60, 40, 6, 4)])
    assert patch_labels(np.zeros((40, 60), int), boxes, 1).area.tolist() == [0] * 4 + [100] * 24


def test_bad_input_is_named():
    with pytest.raises(InputError, match="below 2"):
        patch_labels(MASK, [[0, 0, 1, 1]], 2)
    with pytest.raises(InputError, match="not a width and height"):
        patch_labels(MASK, [[3, 0, 1, 1]], 3)
    with pytest.raises(InputError, match=r"boxes \[patch, 4\]"):
        patch_labels(MASK, [0, 0, 1, 1], 3)
