"""Photos of more than 8 bits a channel, and TIFFs in which 0 is white."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from test_data_masks import EXPECTED, VALUES, write
from test_photo_forms import GREY, PIXELS, STORED, assert_shows, encoded

from vlm_lens.data import load_photo, mask_folders
from vlm_lens.data.photos import check_photo
from vlm_lens.errors import InputError, PhotoError


def in_bits(pixels, bits):
    return np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)


def tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def png(values):
    """Written by hand, since Pillow saves no 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def opaque(values):
    return np.dstack([values, np.full(values.shape[:2], 65535, np.uint16)])


def in_planes(values, **options):
    return tiff(values.transpose(2, 0, 1), planarconfig="separate", **options)


COLOUR_FORMS = {
    "array": lambda x: x,
    "array with alpha": opaque,
    "png": png,
    "png with alpha": lambda x: png(opaque(x)),
    "opened png": lambda x: Image.open(io.BytesIO(png(x))),
    "ppm": lambda x: b"P6 20 12 65535\n" + x.astype(">u2").tobytes(),
    "tiff": tiff,
    "big-endian tiff": lambda x: tiff(x, byteorder=">"),
    "compressed tiff": lambda x: tiff(x, compression="zlib", predictor=True),
    "compressed big-endian tiff": lambda x: tiff(x, compression="zlib", byteorder=">"),
    "tiled tiff": lambda x: tiff(x, tile=(16, 16)),
    "tiff with alpha": lambda x: tiff(opaque(x)),
    "turned tiff": lambda x: tiff(STORED[6](x), extratags=[(274, "H", 1, 6)]),
    "planar tiff": in_planes,
    "compressed planar tiff": lambda x: in_planes(x, compression="zlib"),
    "turned planar tiff": lambda x: in_planes(STORED[7](x), extratags=[(274, "H", 1, 7)]),
}
GREY_FORMS = {
    "grey array": lambda x: x,
    "grey png": lambda x: encoded(Image.fromarray(x), "PNG"),
    "grey png with alpha": lambda x: png(opaque(x)),
    "grey tiff": tiff,
    "grey tiff with alpha": lambda x: tiff(opaque(x), photometric="minisblack", extrasamples=["unassalpha"]),
}
FORMS = COLOUR_FORMS | GREY_FORMS


@pytest.mark.parametrize("form", FORMS)
def test_a_depth_that_the_file_doesnt_state_is_asked_for(form):
    pixels, save = (PIXELS if form in COLOUR_FORMS else GREY), FORMS[form]
    assert_shows(save(in_bits(pixels, 16)), pixels)
    assert_shows(save(in_bits(pixels // 20, 16)), pixels // 20)  # widened from 8 bits, so it is truly dark
    for bits in (8, 10, 12, 14):
        with pytest.raises(PhotoError, match="bits=12"):
            load_photo(save(in_bits(pixels, bits)))
        assert_shows(load_photo(save(in_bits(pixels, bits)), bits=bits), pixels)
    assert np.asarray(load_photo(save(in_bits(pixels, 12)), bits=16)).max() in (15, 16)
    with pytest.raises(PhotoError, match="10 bits can't hold"):
        load_photo(save(in_bits(pixels, 12)), bits=10)


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS // 20, GREY // 20], ids=["bright", "dark", "grey"])
def test_a_depth_that_the_file_states_is_used(pixels, bits):
    values, white = in_bits(pixels, bits), 2**bits - 1
    assert_shows(tiff(values, extratags=[(281, "H", 1, white)]), pixels)
    header = f"P{5 if pixels.ndim == 2 else 6} 20 12 {white}\n"
    assert_shows(header.encode() + values.astype(">u2").tobytes(), pixels)


def test_the_depth_changes_no_8_bit_photo_and_must_be_possible():
    for source in (PIXELS, PIXELS / 255, encoded(Image.fromarray(PIXELS), "PNG")):
        assert_shows(load_photo(source, bits=12), PIXELS)
    with pytest.raises(InputError, match="from 8 to 16"):
        load_photo(PIXELS, bits=4095)


def test_full_range_colour_keeps_the_pixels_that_stored_hashes_were_made_of():
    values = np.random.default_rng(0).integers(0, 65536, PIXELS.shape, np.uint16)
    for content in (png(values), tiff(values)):
        assert_shows(content, values >> 8)


def test_colour_that_pillow_has_already_cut_is_refused():
    image = Image.open(io.BytesIO(tiff(in_bits(PIXELS, 12))))
    image.load()
    with pytest.raises(PhotoError, match="Give its file"):
        load_photo(image)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_min_is_white(order, compression):
    inks = 255 - GREY
    options = {"photometric": "miniswhite", "byteorder": order, "compression": compression}
    for values in (inks, in_bits(inks, 16), inks / np.float32(255), inks / 255):
        check_photo(tiff(values, **options))
        assert_shows(tiff(values, **options), GREY)
    assert_shows(tiff(inks > 99, **options), 255 * (inks <= 99))
    assert_shows(tiff(in_bits(inks, 12), extratags=[(281, "H", 1, 4095)], **options), GREY)
    with_alpha = np.dstack([inks, np.full_like(inks, 255)])
    assert_shows(tiff(with_alpha, extrasamples=["unassalpha"], **options), GREY)


def test_other_tiffs_that_pillow_cant_open():
    fractions = PIXELS / np.float32(255)
    assert_shows(tiff(fractions), PIXELS)
    with pytest.raises(PhotoError, match="2 pages"):
        load_photo(tiff(np.stack([fractions, fractions]), photometric="rgb"))
    with pytest.raises(PhotoError, match="grey or RGB"):
        load_photo(tiff(np.dstack([fractions, fractions]), photometric="minisblack", planarconfig="contig"))


def test_a_min_is_white_mask_gives_its_stored_values(tmp_path):
    def read(values):
        path.write_bytes(tiff(values, photometric="miniswhite"))
        return mask_folders(tmp_path).heldout[0].mask().tolist()

    path = write(tmp_path) / "val/masks/猫 1.a.png"
    assert read(VALUES) == read(VALUES.astype(np.uint16)) == EXPECTED
    for black_and_white in (VALUES == 1, np.uint8(255) * (VALUES == 1)):
        with pytest.raises(InputError, match="min-is-white"):
            read(black_and_white)


@pytest.mark.parametrize("form", ["array", "tiff", "png", "grey png"])
def test_a_hot_pixel_proves_no_depth(form):
    pixels = (PIXELS if form in COLOUR_FORMS else GREY).copy()
    values = in_bits(pixels, 12)
    values[0, 0] = 65535
    pixels[0, 0] = 255
    with pytest.raises(PhotoError, match="bits=12"):
        load_photo(FORMS[form](values))
    assert_shows(load_photo(FORMS[form](values), bits=12), pixels)
