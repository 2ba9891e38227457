"""Photos as files, arrays and folders from other people's machines."""

import io
import os
import struct
import unicodedata
import warnings

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

import vlm_lens as vl
from vlm_lens.data.photos import check_photo, load_photo
from vlm_lens.data.samples import as_samples
from vlm_lens.errors import InputError, PhotoError

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = PIXELS[..., 0]
CLEAN = Image.fromarray(PIXELS)
# How each EXIF orientation stores an upright picture, from the standard's table of rows and columns.
STORED = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x[:, ::-1].swapaxes(0, 1),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: x[::-1].swapaxes(0, 1),
}


def tag(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def encoded(image, form, **options):
    image.copy().save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def assert_shows(source, expected):
    np.testing.assert_array_equal(load_photo(source), np.broadcast_to(np.atleast_3d(expected), (12, 20, 3)))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".PNG", ".tif", ".webp"])
def test_every_orientation_in_every_depth(tmp_path, orientation, suffix):
    forms = [(PIXELS, PIXELS), (GREY, GREY), (GREY * np.uint16(257), GREY)]
    for pixels, expected in forms[: 2 if suffix == ".webp" else 3]:
        path = tmp_path / f"写真 1{suffix}"
        Image.fromarray(STORED[orientation](pixels)).save(path, exif=tag(orientation), lossless=True)
        assert_shows(path, expected)
        assert_shows(load_photo(path), expected)
        assert_shows(Image.open(io.BytesIO(path.read_bytes())), expected)


def test_a_turned_jpeg_with_damaged_or_xmp_tags():
    stored = Image.fromarray(STORED[6](PIXELS))
    expected = np.rot90(np.array(Image.open(io.BytesIO(encoded(stored, "JPEG")))), -1)
    assert_shows(encoded(stored, "JPEG", exif=tag(6)), expected)
    assert_shows(load_photo(encoded(stored, "JPEG", xmp=b'<x tiff:Orientation="6"/>')), expected)
    # The second tag, a resolution, is text where a fraction belongs.
    odd = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 3, b"ab", 0)
    assert_shows(encoded(stored, "JPEG", exif=odd, dpi=(72, 72)), expected)
    assert_shows(encoded(CLEAN, "PNG", exif=b"not exif at all"), PIXELS)


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        ("L", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("PA", "TIFF"),
        ("CMYK", "TIFF"),
        ("I", "TIFF"),
        ("F", "TIFF"),
        ("L", "BMP"),
        ("L", "PPM"),
        ("RGBA", "PNG"),
        ("RGBA", "TIFF"),
        ("L", "JPEG2000"),
    ],
)
def test_modes_in_files(mode, form):
    assert_shows(encoded(Image.fromarray(GREY).convert(mode), form), GREY)


def test_deep_files(tmp_path):
    deep = GREY * np.uint16(257)
    assert_shows(encoded(Image.fromarray(deep), "PPM"), GREY)
    assert_shows(encoded(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY)
    for pixels, expected in ((deep, GREY), (PIXELS * np.uint16(257), PIXELS)):
        for order in "<>":
            tifffile.imwrite(tmp_path / "a.tif", pixels, byteorder=order)
            assert_shows(tmp_path / "a.tif", expected)


def test_each_kind_of_transparency_is_white():
    expected = np.where(GREY[0, 0] == GREY, 255, GREY)
    for mode in ("L", "P"):
        image = Image.fromarray(GREY).convert(mode)
        assert_shows(encoded(image, "PNG", transparency=int(GREY[0, 0])), expected)
    deep = Image.fromarray(GREY * np.uint16(257))
    assert_shows(encoded(deep, "PNG", transparency=257 * int(GREY[0, 0])), expected)
    assert_shows(np.dstack([0 * PIXELS, GREY]), 255 - GREY)


def press_profile():
    """An ICC profile of a press whose cyan ink prints as L* = 50 grey, and whose other inks as black."""
    corners = bytes([255, 128, 128] + [0, 128, 128] * 7 + [128, 128, 128] + [0, 128, 128] * 7)
    matrix, curve = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel()), bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + 4 * curve + corners + 3 * curve
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
def test_cmyk_follows_its_profile(form):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert load_photo(encoded(cyan, form)).getpixel((0, 0)) == (0, 255, 255)
    shown = load_photo(encoded(cyan, form, icc_profile=press_profile()))
    assert shown.getpixel((0, 0)) == pytest.approx((119, 119, 119), abs=2)  # sRGB's value for L* = 50
    with pytest.warns(UserWarning, match="unusable CMYK profile"):
        assert load_photo(encoded(cyan, form, icc_profile=b"junk")).getpixel((0, 0)) == (0, 255, 255)


def test_an_rgb_profile_changes_nothing():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert_shows(encoded(CLEAN, "PNG", icc_profile=profile), PIXELS)


def test_pages_and_animations(tmp_path):
    other = Image.new("RGB", CLEAN.size)
    scan = encoded(other, "TIFF", save_all=True, append_images=[CLEAN.copy()])
    for read in (load_photo, check_photo):
        with pytest.raises(PhotoError, match="2 pages"):
            read(scan)
    (page := Image.open(io.BytesIO(scan))).seek(1)
    assert_shows(page, PIXELS)
    with tifffile.TiffWriter(tmp_path / "pyramid.tif") as file:
        file.write(PIXELS), file.write(PIXELS[::2, ::2], subfiletype=1)
    assert_shows(tmp_path / "pyramid.tif", PIXELS)
    with pytest.warns(UserWarning, match="only its first frame"):
        assert_shows(encoded(CLEAN, "PNG", save_all=True, append_images=[other]), PIXELS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a phone's JPEG with a depth map inside is one photo
        assert load_photo(encoded(CLEAN, "MPO", save_all=True, append_images=[other])).size == CLEAN.size


@pytest.mark.parametrize("kind", ["uint8", "int16", "int32", "int64", "float16", "float32", "float64"])
def test_arrays_of_each_type_and_layout(kind):
    for scale in (1, 255) if "float" in kind else (1,):
        last = (PIXELS / scale).astype(kind)
        for pixels in (last, last.transpose(2, 0, 1), last[None], last.transpose(2, 0, 1)[None]):
            assert_shows(pixels, PIXELS)
            assert_shows(torch.tensor(pixels), PIXELS)
        for pixels in (last[..., 0], last[..., :1], last[None, ..., 0], last[None, None, ..., 0]):
            assert_shows(pixels, GREY)


def test_other_arrays_and_holders(tmp_path):
    assert_shows((PIXELS * np.uint16(257)).astype(">u2"), PIXELS)
    assert_shows(GREY > 99, 255 * (GREY > 99))
    assert_shows(torch.tensor(PIXELS).bfloat16().requires_grad_(), PIXELS)
    assert_shows((GREY > 99) * 1.002 - 0.001, 255 * (GREY > 99))  # rounding has left 0 to 1
    assert_shows((GREY % 4).astype(float), GREY % 4)
    (tmp_path / "a.png").write_bytes(content := encoded(CLEAN, "PNG"))
    holders = [bytearray(content), memoryview(content), io.BytesIO(content), f"file://{tmp_path}/a.png"]
    for holder in holders:
        (sample,) = as_samples(holder)[0]
        assert_shows(sample.images, PIXELS)


@pytest.mark.parametrize(
    ("pixels", "words"),
    [
        (PIXELS / 230, "scale can't be told"),  # as after bicubic resizing; read as 0 to 255 it is black
        (PIXELS / 64, "scale can't be told"),
        (PIXELS.astype(int) * 257, "uint16"),
        (PIXELS * np.nan, "nan"),
        (PIXELS.astype(np.uint16), "black in 16 bits"),
        (np.stack([PIXELS, PIXELS]), "several as a list"),
        (PIXELS[:4], "colour axis"),
        (PIXELS[:0], "colour axis"),
        (PIXELS.astype(str), "not pixel values"),
        (Image.new("RGB", (0, 4)), "no pixels"),
    ],
)
def test_ambiguous_pixels_are_refused(pixels, words):
    with pytest.raises(PhotoError, match=words):
        load_photo(pixels)


def test_a_videos_array_has_one_scale():
    frames = np.stack([PIXELS % 2, PIXELS]).astype(np.float32)
    for source in (frames, torch.tensor(frames).permute(0, 3, 1, 2)):
        np.testing.assert_array_equal(vl.Video(source).read().frames, frames)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF"])
def test_a_file_that_was_cut_short_is_named(tmp_path, form):
    content = encoded(vl.testing.photo(90, 90), form)
    (path := tmp_path / "cut.jpg").write_bytes(content[: len(content) * 3 // 4])
    for read in (load_photo, check_photo, lambda path: load_photo(lazily(path))):
        with pytest.raises(PhotoError, match=r"cut\.jpg can't be read"):
            read(path)
    path.write_bytes(content + b"a phone's trailer" * (form == "JPEG"))
    check_photo(path)
    assert load_photo(path).size == (90, 90)


def lazily(path):
    try:
        return Image.open(path)
    except OSError:
        return path


def test_other_things_under_a_photos_name(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(CLEAN, "EPS"))
    (tmp_path / "b.jpg").touch()
    (tmp_path / "c.HEIC").touch()
    (tmp_path / "d.jpg").mkdir()
    cases = {"a.jpg": "drawing", "b.jpg": "unknown format", "c.HEIC": "pillow-heif", "d.jpg": "a folder"}
    for name, words in (cases | {"e" * 999: "No such photo", "f\0": "No such photo"}).items():
        with pytest.raises(PhotoError, match=words):
            load_photo(tmp_path / name)


def ids(folder):
    return [sample.id for sample in as_samples(folder)[0]]


def test_folders_with_strays_links_and_other_scripts(tmp_path):
    root, decomposed = tmp_path / ".cache/photos", unicodedata.normalize("NFD", "é.JPEG")
    strays = ["._a.png", ".git/a.png", "__MACOSX/b/a.png", "b/@eaDir/a.png/thumb.jpg", "Thumbs.db", "a.txt"]
    for name in ["a.png", "b/c/猫 1.TIFF", decomposed, os.fsdecode(b"f\xe9.png"), "../more/x.webp", *strays]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        CLEAN.save(root / name, "PNG")
    links = {
        "linked": "../more",
        "twice": "../more",
        "again": "b",
        "b/loop": "..",
        "up": "..",
        "../more/loop": ".",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    with pytest.warns(UserWarning, match="linked is a link"):
        assert ids(root) == ["a.png", "b/c/猫 1.TIFF", "f\\udce9.png", "linked/x.webp", "é.JPEG"]
    for sample in as_samples(root)[0]:
        assert_shows(sample.images, PIXELS)
    (root / "gone.png").symlink_to("nowhere.png")
    assert "gone.png" in ids(root)  # to be named as missing, not dropped


def test_a_depth_map_beside_photos_is_left_out_and_noted(tmp_path):
    CLEAN.convert("L").save(tmp_path / "depth.pgm")
    assert ids(tmp_path) == ["depth.pgm"]
    CLEAN.save(tmp_path / "a.ppm")
    with pytest.warns(UserWarning, match=r"depth\.pgm are left out"):
        assert ids(tmp_path) == ["a.ppm"]


def test_photos_in_formats_that_pillow_lacks_are_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.HEIC").touch()
    with pytest.raises(InputError, match="pillow-heif"):
        ids(tmp_path)
    CLEAN.save(tmp_path / "b.jpg"), (tmp_path / "b.CR2").touch()
    with pytest.warns(UserWarning, match=r"1 photo\(s\) such as .*a\.HEIC"):
        assert ids(tmp_path) == ["b.jpg"]


def test_a_name_spelt_as_another_system_would_find_it(tmp_path):
    (folder := tmp_path / unicodedata.normalize("NFD", "Été")).mkdir()
    CLEAN.save(folder / "ü.PNG")
    assert_shows(f"{tmp_path}/été\\{unicodedata.normalize('NFD', 'Ü')}.png", PIXELS)
    CLEAN.save(folder / "ab.png"), CLEAN.save(folder / "AB.png")
    if len(list(folder.iterdir())) == 3:
        with pytest.raises(PhotoError, match="No such photo"):
            load_photo(folder / "Ab.png")


def test_the_model_and_the_boxes_get_the_upright_photo(tiny, tmp_path):
    model, site = tiny("llava"), "blocks.0.hook_visual"  # its centre crop tells wide from tall
    Image.fromarray(STORED[6](PIXELS)).save(tmp_path / "a.TIF", exif=tag(6))
    clean = model.prepare(CLEAN)
    turn = {"role": "user", "content": [{"type": "image", "path": str(tmp_path / "a.TIF")}, "Hi"]}
    tensor = torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255
    batches = [model.prepare(tmp_path / "a.TIF"), model.prepare(None, [turn]), model.prepare(tensor)]
    for batch in (*batches, model.prepare_batch(tmp_path), model.prepare_batch(tensor)):
        assert torch.equal(batch.inputs["pixel_values"], clean.inputs["pixel_values"])
        assert torch.equal(batch.boxes(site)[0], clean.boxes(site)[0])
