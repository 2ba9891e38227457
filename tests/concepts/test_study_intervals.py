"""A study's intervals count a held-out photo once, under however many names it is given."""

import copy
from dataclasses import replace

import pandas as pd
import pytest
import torch

import vlm_lens as vl
from vlm_lens.concepts.intervals import resample, resample_copies

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SITE = "blocks.0.hook_visual"


def test_copies_are_drawn_together():
    assert torch.equal(resample_copies("abc", 50, 0), resample(3, 50, 0))
    assert torch.equal(resample_copies("abaca", 50, 0), resample(3, 50, 0)[:, [0, 1, 0, 2, 0]])


def test_copies_of_held_out_photos_narrow_no_interval(gemma, tmp_path):
    data = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path / "coco", fit=2, heldout=2))
    copies = [copy.copy(photo) for photo in data.heldout]
    for photo in copies:
        photo.id += " again"
    options = {
        "sites": SITE,
        "transports": "identity",
        "controls": "none",
        "min_photos": 1,
        "progress": False,
    }
    twice = vl.dissect(
        gemma, replace(data, heldout=(*data.heldout, *copies)), tmp_path / "twice", causal=True, **options
    )
    assert twice.causal["photos"].max() == 2
    assert set(twice.causal_trials["photo"]) == {photo.id for photo in data.heldout}
    once = vl.dissect(gemma, data, tmp_path / "once", **options)
    columns = ["heldout_iou", "heldout_low", "heldout_high"]
    pd.testing.assert_frame_equal(twice.detectors[columns], once.detectors[columns])
