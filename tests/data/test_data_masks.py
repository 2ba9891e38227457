"""Folders of class-index masks, and their name lists."""

import numpy as np
import pytest
from PIL import Image

from vlm_lens.data.labelled.masks import mask_folders
from vlm_lens.data.labelled.names import read_names
from vlm_lens.errors import InputError

VALUES = np.array([[0, 0, 1], [2, 255, 1]], np.uint8)
EXPECTED = [[0, 0, 1], [2, -1, 1]]


def write(root, layout="{split}/{kind}"):
    for shade, split in enumerate(("train", "val")):
        for kind, pixels in (("images", VALUES // 2 + shade), ("masks", VALUES)):
            folder = root / layout.format(split=split, kind=kind)
            folder.mkdir(parents=True)
            Image.fromarray(pixels).save(folder / "猫 1.a.png")
            (folder / "Thumbs.db").touch()
    (root / "names.txt").write_text("sky\nroad\ncat\n")
    return root


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}"])
@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "LA"])
def test_layouts_and_mask_modes(tmp_path, layout, mode):
    image = Image.fromarray(VALUES).convert(mode)
    if mode == "P":
        image.putpalette(list(range(255, -1, -1)) * 3)
    for path in write(tmp_path, layout).glob("**/masks/**/*.png"):
        image.save(path)
    data = mask_folders(tmp_path).validate()
    assert data.concepts == ("sky", "road", "cat") and data.fit[0].id == "train/猫 1.a"
    assert data.heldout[0].mask().tolist() == EXPECTED and data.heldout[0].concepts == {0, 1, 2}


def test_sparse_values_void_and_shared_names(tmp_path):
    Image.fromarray(np.array([[900, 0, 7], [255, 8, 7]], np.uint16)).save(
        write(tmp_path) / "val/masks/猫 1.a.png"
    )
    data = mask_folders(tmp_path, {900: "cat", 7: "road", 8: "Road", 255: "sky", 0: "none"}, void=0)
    assert data.concepts == ("road", "sky", "cat")
    assert data.heldout[0].mask().tolist() == [[2, -1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\xef\xbb\xbfsky\r\n\r\n# remark\r\n road, street \r\n\r\n"),
        ("a.txt", "1: road, street\n0 sky\n".encode("utf-16")),
        ("a.txt", b"Idx\tRatio\tName\n0\t0.1\tsky\n1\t0.2\troad, street\n"),
        ("a.csv", b'My classes;\nName;ID\nsky;0\n;\n"road, street";1.0\n'),
        ("a.csv", b'0,sky\n1,"road, street"\n'),
        ("a.json", b'["sky", "road, street"]'),
        ("a.json", b'{"id2label": {"1": "road, street", "0": "sky"}}'),
        ("a.json", b'{"road, street": 1, "sky": 0}'),
        ("a.json", b'[{"id": "1", "name": "road, street"}, {"id": 0, "name": "sky", "colour": 3}]'),
    ],
)
def test_name_lists_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_names(tmp_path / name) == {0: "sky", 1: "road, street"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"My classes\n0 sky\n1 road", "'My classes' has no value"),
        (b"1 sky\n1 road", "two names"),
        (b"sky,1\nroad,2", "a number after the name"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_ambiguous_name_lists_are_refused(tmp_path, content, message):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_names(tmp_path / "names.txt")


@pytest.mark.parametrize(
    ("pixels", "form", "message"),
    [
        (VALUES // 3, "PNG", "value 85, which has no name"),
        (VALUES[:, :2], "PNG", "is 2x2, but .* is 3x2"),
        (np.dstack([VALUES, 0 * VALUES, VALUES]), "PNG", "colours, not class indices"),
        (VALUES, "JPEG", "Export masks as PNG"),
        (VALUES / np.float32(2), "TIFF", "fractions"),
    ],
)
def test_faulty_masks_are_named(tmp_path, pixels, form, message):
    Image.fromarray(pixels).save(write(tmp_path) / "val/masks/猫 1.a.png", format=form)
    with pytest.raises(InputError, match=message):
        mask_folders(tmp_path).validate()


def test_a_file_without_its_partner_is_named(tmp_path):
    Image.fromarray(VALUES).save(write(tmp_path) / "val/masks/b.png")
    Image.fromarray(VALUES).save(tmp_path / "val/images/c.PNG")
    skipped = mask_folders(tmp_path).validate(skip_unreadable=True).skipped
    assert skipped["val/b"].endswith("b.jpg is missing.") and skipped["val/c"].endswith("c.png is missing.")
    with pytest.raises(InputError, match="Expected a/images and a/masks"):
        mask_folders(tmp_path, splits=("a", "b"))


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_masks_follow_the_exif_rotation(tmp_path, orientation, form):
    """The photo's pixels are its classes, so the mask must equal the photo as shown."""
    stored, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = orientation
    options = {"format": form, "exif": exif, "lossless": True, "compression": "tiff_lzw"}
    Image.fromarray(stored).save(write(tmp_path) / "val/images/猫 1.a.png", **options)

    def read(**options):
        return mask_folders(tmp_path, list("abcdef"), **options).heldout[0]

    shown = np.asarray(read().image())[..., 0]
    assert shown.tolist() != stored.tolist()
    for drawn_on, values in (("stored", stored), ("upright", shown)):
        Image.fromarray(values).save(tmp_path / "val/masks/猫 1.a.png")
        assert read(drawn_on=drawn_on).mask().tolist() == shown.tolist()
        if orientation >= 5:
            assert read().mask().tolist() == shown.tolist()
        else:
            with pytest.raises(InputError, match="fits it either way"):
                read().mask()
