"""Each form of a photo gives the clean photo's pixels, or a clear error."""

import numpy as np
import pytest
import torch
from PIL import Image

import vlm_lens as vl
from vlm_lens.errors import InputError

CLEAN = vl.testing.photo(20, 12)
PIXELS = np.array(CLEAN)
GREY = np.array(CLEAN.convert("L"))


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint16) * 257,
        torch.tensor(PIXELS).permute(2, 0, 1),
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
        CLEAN.convert("RGBA"),
        CLEAN.convert("CMYK"),
    ],
)
def test_arrays_and_modes(source):
    np.testing.assert_array_equal(vl.data.load_photo(source), PIXELS)


def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(np.array(vl.data.load_photo(tmp_path / "deep.png"))[..., 1], GREY)


def test_exif_rotation_is_applied_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "фото 1.png", exif=exif)
    np.testing.assert_array_equal(vl.data.load_photo(vl.data.load_photo(tmp_path / "фото 1.png")), PIXELS)


def test_what_is_transparent_is_white():
    assert vl.data.load_photo(Image.new("RGBA", (5, 5), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (PIXELS / 127.5 - 1, "normalisation"),
        (np.zeros((3, 9, 3)), "colour axis"),
        (b"not a photo", "can't be read"),
        ("missing.jpg", "No such photo"),
        (3, "got int"),
    ],
)
def test_what_cannot_be_read_says_why(source, words):
    with pytest.raises(InputError, match=words):
        vl.data.load_photo(source)
