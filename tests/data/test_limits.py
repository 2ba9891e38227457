"""Each limit refuses one more than it allows, before the work, and says how to raise it."""

import io
import json
import runpy
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from test_data_coco import edit, write_shapes
from test_video import write_video

import vlm_lens as vl
from vlm_lens import limits
from vlm_lens.data.labelled.zips import Place
from vlm_lens.errors import InputError, LimitError, PhotoError
from vlm_lens.paradigms.training.conversations import read_records


@pytest.fixture
def edge(monkeypatch):
    def check(name, amount, action):
        monkeypatch.setattr(limits, name, amount)
        action()
        monkeypatch.setattr(limits, name, amount - 1)
        with pytest.raises(LimitError, match=rf"vl\.limits\.{name} .*VLM_LENS_MAX_{name.upper()}"):
            action()
        monkeypatch.undo()

    return check


def claiming(side):
    """A PNG's header with no pixels behind it, so that decoding it would give another error."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_huge_photo_is_refused_by_its_header(side):
    before = Image.MAX_IMAGE_PIXELS
    with pytest.raises(LimitError, match="limit is 250,000,000") as caught:
        vl.data.load_photo(claiming(side))
    assert isinstance(caught.value, PhotoError) and before == Image.MAX_IMAGE_PIXELS


def test_a_huge_array_is_refused_before_it_is_copied():
    with pytest.raises(LimitError):
        vl.data.load_photo(np.broadcast_to(0.5, (10**6, 10**6, 3)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_our_limit_on_pixels_holds_and_not_pillows(edge, monkeypatch, form):
    photo = vl.testing.photo(20, 10)
    photo.save(file := io.BytesIO(), form)
    for source in (file.getvalue(), photo, np.array(photo)):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
        edge("pixels", 200, lambda source=source: vl.data.load_photo(source))


def test_a_huge_size_in_a_label_file(tmp_path):
    write_shapes(tmp_path, "instances", ["cat"], [])
    edit(tmp_path / "instances_val2017.json", lambda d: d["images"][0].update(width=10**6, height=10**6))
    with pytest.raises(LimitError, match=r"a\.png \(1000000x1000000\)"):
        vl.data.coco_instances(tmp_path).heldout[0].mask()


def test_frames(edge, tmp_path, gemma, photos):
    file, frames = write_video(tmp_path / "clip.mp4"), np.zeros((20, 48, 64, 3), np.uint8)
    for video in (vl.Video(file, 10**9), vl.Video(frames), vl.Video(list(frames))):
        edge("frames", 20, video.read)
        edge("frames", 20, video.check)
        edge("pixels", 64 * 48, video.read)
        edge("video_pixels", 20 * 64 * 48, video.read)
    edge("frames", 4, lambda: gemma.prepare(photos))


def test_prompts(edge, gemma, photos, monkeypatch):
    edge("prompt_characters", 8, lambda: gemma.prepare(None, "Count", answer="Two"))
    length = gemma.prepare(photos[0]).shape[1]
    edge("prompt_tokens", length, lambda: gemma.prepare(photos[0]))
    with pytest.raises(LimitError, match="10,000,000 characters"):
        gemma.prepare(None, "a" * 10**7)
    monkeypatch.setattr(gemma.adapter.text_config, "max_position_embeddings", length - 1)
    with pytest.warns(UserWarning, match=f"longer than the {length - 1} positions"):
        gemma.prepare(photos[0])


def test_a_long_training_record_is_named(tmp_path, monkeypatch):
    turns = [{"from": "human", "value": "Count"}, {"from": "gpt", "value": "Two"}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"conversations": turns}))
    monkeypatch.setattr(limits, "prompt_characters", 7)
    with pytest.raises(InputError, match="line 1: it has 8 characters"):
        read_records(tmp_path / "a.jsonl")


def test_files(edge, tmp_path):
    (path := tmp_path / "a.json").write_text(" " * 5000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(path, "a.json")
    edge("input_bytes", 5000, Place(path).read)
    edge("input_bytes", 5000, Place(tmp_path / "a.zip", ("a.json",)).read)
    edge("artifact_bytes", 5000, lambda: limits.check_file(path))


def test_limits_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLM_LENS_MAX_PIXELS", "5e8")
    monkeypatch.setenv("VLM_LENS_MAX_FRAMES", "many")
    fresh = runpy.run_path(limits.__file__)
    assert fresh["pixels"] == 500_000_000
    with pytest.raises(InputError, match="VLM_LENS_MAX_FRAMES take a number"):
        fresh["check"]("frames", 1, "A video")
