"""Unreadable and rotated photos, wrong arguments, full disks and later releases, as a study meets them."""

import errno
import importlib
import os
import shutil

import pytest
import torch
from PIL import Image

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.concepts import apply, store_key
from vlm_lens.errors import InputError, OutOfMemoryError, PhotoError
from vlm_lens.storage.atomic import DiskFullError

pytestmark = pytest.mark.filterwarnings("ignore:With only")
QUICK = {"sites": "blocks.1.hook_visual", "transports": "identity", "controls": "none"}
QUICK |= {"progress": False, "draws": 20, "min_photos": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return vl.testing.write_coco(tmp_path_factory.mktemp("coco"), fit=3, heldout=3)


@pytest.fixture(scope="module")
def data(root):
    return vl.data.coco_panoptic(root)


@pytest.fixture(scope="module")
def study(tiny, root, data):
    return vl.dissect(tiny("gemma3"), data, root / "study", **QUICK)


def test_unreadable_photos_are_named_or_skipped_and_listed(gemma, root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "coco")
    (broken := min(copy.glob("val2017/*"))).write_bytes(b"cut")
    with pytest.raises(PhotoError, match=broken.name):
        vl.dissect(gemma, vl.data.coco_panoptic(copy), tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()
    with pytest.warns(UserWarning, match="1 unreadable photo"):
        vl.dissect(gemma, vl.data.coco_panoptic(copy), tmp_path / "out", skip_unreadable=True, **QUICK)
    meta = vl.load_study(tmp_path / "out").meta
    assert meta["heldout_photos"] == 2 and [broken.name in why for why in meta["skipped"].values()] == [True]


def test_the_command_is_told_how_cocos_masks_were_drawn(gemma, root, tmp_path, monkeypatch, capsys):
    copy = shutil.copytree(root, tmp_path / "coco")
    exif, turned = Image.Exif(), min(copy.glob("val2017/*"))
    exif[0x0112] = 3  # upside down, so that the mask fits either way
    Image.open(turned).copy().save(turned, exif=exif)
    monkeypatch.setattr("vlm_lens.cli.options.load_model", lambda *_, **__: gemma)
    command = ["dissect", "tiny", "--coco", str(copy), "--out", str(tmp_path / "out"), "--draws", "20"]
    command += [
        "--sites",
        QUICK["sites"],
        "--transports",
        "identity",
        "--controls",
        "none",
        "--min-photos",
        "1",
    ]
    for flags, code, message in (
        ([], 1, "--drawn-on"),
        (["--drawn-on", "stored"], 0, ""),
        (["--drawn-on", "upright"], 1, "other data"),
        (["--drawn-on", "stored", "--causal-photos", "1"], 1, "Add --causal"),
    ):
        with pytest.raises(SystemExit) as ended:
            main([*command, *flags])
        assert (ended.value.code or 0) == code and message in capsys.readouterr().err


def test_a_name_is_no_model(data, study, tmp_path):
    with pytest.raises(InputError, match=r"vl\.load"):
        vl.dissect("org/name", data, tmp_path)
    with pytest.raises(InputError, match=r"vl\.load"):
        study.apply("org/name", data.fit[0].image())


def test_open_edits_never_reach_a_finished_studys_store(gemma, root, data, study):
    with gemma.edited(vl.edits.ablate(gemma)), pytest.raises(InputError, match=r"model\.edited"):
        vl.dissect(gemma, data, root / "study", **QUICK)


def test_running_out_of_memory_while_applying(gemma, data, study, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(apply.ItemScores, "read", fail)
    with pytest.raises(OutOfMemoryError, match="Name one site"):
        study.apply(gemma, data.fit[0].image())


def test_patches_are_never_mapped_onto_a_full_disk(gemma, data, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(DiskFullError, match="Free some space"):
        vl.dissect(gemma, data, tmp_path, memory=100, **QUICK)


def test_a_release_doesnt_orphan_stores(gemma, monkeypatch):
    before = store_key.view_key(gemma, "a")
    monkeypatch.setattr(vl, "__version__", "9.9.9")
    assert importlib.reload(store_key).view_key(gemma, "a") == before
