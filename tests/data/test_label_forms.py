"""Labels, prompts and configs as people save them, and the faults that would shift or turn labels."""

import json
import shutil
import unicodedata
import zipfile

import av
import numpy as np
import pytest
import tifffile
from PIL import Image
from test_data_coco import FIRST_HELDOUT, VAL, edit, write_shapes
from test_data_masks import EXPECTED, VALUES, write
from test_photo_forms import STORED, tag

from vlm_lens.data import coco_instances, coco_panoptic, mask_folders
from vlm_lens.data.labelled.names import read_names
from vlm_lens.data.samples import as_samples
from vlm_lens.errors import InputError
from vlm_lens.paradigms.training.conversations import Examples, read_records
from vlm_lens.paradigms.training.recipe import SHIPPED, read_recipe
from vlm_lens.testing.coco import write_coco

MASK, PHOTO = "val/masks/猫 1.a.png", "val/images/猫 1.a.png"
SAVED = [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def nfd(text):
    return unicodedata.normalize("NFD", text)


# Rotation


@pytest.mark.parametrize("orientation", range(2, 9))
def test_panoptic_masks_drawn_either_way(tmp_path, orientation):
    """The photo is square, so no size tells."""
    root = write_coco(tmp_path, 8, 1)
    clean = coco_panoptic(root).heldout[0]
    pixels, expected = np.array(clean.image()), clean.mask()
    mask_file = root / f"annotations/panoptic_val2017/{FIRST_HELDOUT}.png"
    stored = Image.fromarray(STORED[orientation](np.array(Image.open(mask_file))))
    turned = Image.fromarray(STORED[orientation](pixels))
    turned.save(root / f"val2017/{FIRST_HELDOUT}.jpg", "PNG", exif=tag(orientation))

    def read(**options):
        photo = coco_panoptic(root, **options).validate(skip_unreadable=True).heldout[0]
        assert np.array_equal(photo.image(), pixels)
        return photo.mask()

    with pytest.raises(InputError, match="fits it either way"):
        read()
    assert np.array_equal(read(drawn_on="upright"), expected)
    stored.save(mask_file, exif=tag(orientation))  # a mask with its own tag is turned once
    assert np.array_equal(read(), expected) and np.array_equal(read(drawn_on="stored"), expected)
    stored.save(mask_file)
    assert np.array_equal(read(drawn_on="stored"), expected)
    edit(root / VAL, lambda d: d["images"][0].update(coco_url="images.cocodataset.org/8.jpg"))
    assert np.array_equal(read(), expected)


def test_polygons_follow_the_rotation(tmp_path):
    write_shapes(tmp_path, "instances", ["cat"], [(0, [[0, 0, 2, 0, 2, 1, 0, 1]])])
    drawn = coco_instances(tmp_path).heldout[0].mask()
    Image.new("L", (8, 6), 1).save(tmp_path / "val2017/a.png", exif=tag(6))
    assert np.array_equal(STORED[6](coco_instances(tmp_path).heldout[0].mask()), drawn)
    Image.new("L", (8, 6), 1).save(tmp_path / "val2017/a.png", exif=tag(3))
    with pytest.raises(InputError, match="fits it either way"):
        coco_instances(tmp_path).validate()
    assert np.array_equal(coco_instances(tmp_path, drawn_on="stored").heldout[0].mask()[::-1, ::-1], drawn)
    assert np.array_equal(coco_instances(tmp_path, drawn_on="upright").heldout[0].mask(), drawn)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", [2, 3, 6])
def test_a_mask_with_its_own_tag_is_turned_once(tmp_path, orientation, form):
    write(tmp_path)
    for name in (MASK, PHOTO):
        Image.fromarray(STORED[orientation](VALUES)).save(tmp_path / name, form, exif=tag(orientation))
    for drawn_on in (None, "stored", "upright"):
        assert mask_folders(tmp_path, drawn_on=drawn_on).heldout[0].mask().tolist() == EXPECTED


# Names and masks


@pytest.mark.parametrize(
    "title",
    [
        "Classes",
        "class names",
        "label",
        "My VOC labels",
        "CLASS_NAMES",
        "Scene:",
        "scene\n=====",
        "scene\n",
    ],
)
def test_a_title_never_shifts_the_names(tmp_path, title):
    (write(tmp_path) / "names.txt").write_text(f"{title}\nsky\nroad\ncat\n")
    with pytest.raises(InputError, match=r'title.*Start a title with "#"'):
        mask_folders(tmp_path)


@pytest.mark.parametrize("first", ["voc", "traffic light"])
def test_a_title_that_looks_like_a_name_is_refused(tmp_path, first):
    (write(tmp_path) / "names.txt").write_text(f"{first}\nsky\nroad\ncat\n")
    with pytest.raises(InputError, match="No mask holds 3, which is 'cat'"):
        mask_folders(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    ["# Classes\nsky\nroad\ncat", "Sky\nroad\ncat", "sky\n\nroad\ncat", "0. sky\n1. road\n2) cat\n3) dog"],
)
def test_lists_without_a_title_are_read(tmp_path, text):
    (write(tmp_path) / "names.txt").write_text(text)
    data = mask_folders(tmp_path)
    assert [name.lower() for name in data.concepts[:3]] == ["sky", "road", "cat"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("object", "road", "cat"), ("sky", "road", "---")])
def test_odd_names_are_kept_where_the_masks_bear_them_out(tmp_path, names):
    (write(tmp_path) / "names.txt").write_text("\n".join(names))
    assert mask_folders(tmp_path).concepts == names


@pytest.mark.parametrize("greys", [[0, 255], [255]])
def test_an_optimisers_palette_never_turns_void_into_a_class(tmp_path, greys):
    path = next((write(tmp_path) / "val/masks").glob("[!.]*.[pP][nN][gG]"))
    image = Image.fromarray((np.asarray(Image.open(path)) % len(greys)).astype(np.uint8), "P")
    image.putpalette([grey for grey in greys for _ in range(3)])
    image.save(path)
    with pytest.raises(InputError, match="palette of greys"):
        mask_folders(tmp_path).validate()


def test_names_with_an_extra_key_or_no_order():
    assert read_names({"0": "sky", "note": "mine"}) == read_names({"sky": 0, "note": "mine"}) == {0: "sky"}
    with pytest.raises(InputError, match="not a list in order"):
        read_names({"sky", "road"})


def test_a_value_with_no_name_is_never_skipped(tmp_path):
    """These masks count from 1. Skipping those with the last class would leave every name shifted."""
    write(tmp_path)
    for split in ("train", "val"):
        for kind in ("images", "masks"):
            Image.fromarray(VALUES % 3 + 1).save(tmp_path / split / kind / "b.png")
    with pytest.raises(InputError, match="value 3, which has no name"):
        mask_folders(tmp_path).validate(skip_unreadable=True)


def test_white_in_black_and_white_masks_is_not_taken_for_void(tmp_path):
    for path in write(tmp_path).glob("*/masks/*.png"):
        Image.fromarray(np.uint8(255) * (VALUES == 1)).save(path)
    with pytest.raises(InputError, match="If 255 is 'cat'"):
        mask_folders(tmp_path, ["background", "cat"])
    assert mask_folders(tmp_path, {0: "background", 255: "cat"}).fit[0].concepts == {0, 1}
    assert mask_folders(tmp_path, ["background", "cat"], void=np.uint8(255)).fit[0].concepts == {0}


def test_an_optimisers_palette_of_greys_is_not_read_by_index(tmp_path):
    image = Image.fromarray(VALUES % 3).convert("P")
    image.putpalette([2] * 3 + [0] * 3 + [1] * 3)
    image.save(write(tmp_path) / MASK)
    with pytest.raises(InputError, match="palette of greys"):
        mask_folders(tmp_path).validate()
    image.putpalette([0] * 3 + [100] * 3 + [200] * 3)  # greys for show
    image.save(tmp_path / MASK)
    assert np.array_equal(mask_folders(tmp_path).heldout[0].mask(), VALUES % 3)


def test_masks_that_would_be_read_inexactly_are_refused(tmp_path):
    def refused(words):
        with pytest.raises(InputError, match=words):
            mask_folders(tmp_path, ["sky", "road", "cat"]).validate()

    deep = np.dstack([VALUES] * 3).astype(np.uint16)
    tifffile.imwrite(write(tmp_path) / MASK, deep, photometric="rgb")
    refused("several 16-bit channels")
    png = av.CodecContext.create("png", "w")
    png.width, png.height, png.pix_fmt = 3, 2, "rgb48be"
    (tmp_path / MASK).write_bytes(bytes(png.encode(av.VideoFrame.from_ndarray(deep, "rgb48be"))[0]))
    refused("several 16-bit channels")
    Image.fromarray(VALUES).save(tmp_path / MASK, "WEBP")
    refused("compressed with loss")
    Image.fromarray(VALUES).save(tmp_path / MASK, "WEBP", lossless=True)
    assert mask_folders(tmp_path).heldout[0].mask().tolist() == EXPECTED


def test_a_damaged_mask_can_be_skipped_after_a_subset(tmp_path):
    write(tmp_path)
    for name in "bc":
        Image.new("L", (3, 2), ord(name)).save(tmp_path / f"train/images/{name}.png")
        (tmp_path / f"train/masks/{name}.png").write_bytes(b"junk")
    data = mask_folders(tmp_path).subset(fit=2).validate(skip_unreadable=True)
    assert len(data.fit) == len(data.skipped) == 1


def test_photos_and_masks_pair_across_systems(tmp_path):
    (write(tmp_path) / PHOTO).rename(tmp_path / "val/images" / nfd("é.PNG"))
    (tmp_path / MASK).rename(tmp_path / "val/masks/é.png")
    shutil.copytree(tmp_path / "val/masks", tmp_path / "val/images/__MACOSX")
    assert [photo.id for photo in mask_folders(tmp_path).validate().heldout] == ["val/é"]


def test_coco_file_names_from_another_system(tmp_path):
    root = write_coco(tmp_path / "coco", 8, 1)
    expected = coco_panoptic(root).fingerprint()
    edit(root / VAL, lambda d: d["images"][0].update(file_name="été.jpg"))
    photo = (root / f"val2017/{FIRST_HELDOUT}.jpg").rename(root / "val2017" / nfd("Été.JPG"))
    assert coco_panoptic(root).fingerprint() == expected
    # As macOS zips it: the name's bytes are UTF-8, with no flag to say so.
    raw = photo.name.encode()
    with zipfile.ZipFile(path := root / "val2017.zip", "w") as archive:
        archive.write(photo, "val2017/" + "x" * len(raw))
    path.write_bytes(path.read_bytes().replace(b"x" * len(raw), raw))
    shutil.rmtree(photo.parent)
    assert coco_panoptic(root).fingerprint() == expected


def test_sixteen_bit_panoptic_masks(tmp_path):
    root = write_coco(tmp_path, 8, 1)
    expected, path = (
        coco_panoptic(root).fingerprint(),
        root / f"annotations/panoptic_val2017/{FIRST_HELDOUT}.png",
    )
    Image.fromarray((np.array(Image.open(path)).astype(int) @ [1, 256, 0]).astype(np.uint16)).save(path)
    edit(root / VAL, lambda d: [s.update(id=s["id"] % 65536) for s in d["annotations"][0]["segments_info"]])
    assert coco_panoptic(root).fingerprint() == expected


# Prompts, training records and configs


@pytest.mark.parametrize(("encoding", "ending"), SAVED)
@pytest.mark.parametrize("suffix", [".JSONL", ".json"])
def test_prompt_files(tmp_path, encoding, ending, suffix):
    rows = [{"ID": 7.0, "Image": "a.png", "Prompt ": "Où?", "Task": "x"}, {"video": "b", "num_frames": "4"}]
    text = json.dumps(rows, indent=1) if suffix == ".json" else "\n\n".join(map(json.dumps, rows))
    (path := tmp_path / f"prompts{suffix}").write_text(text, encoding, newline=ending)
    first, second = as_samples(path)[0]
    assert (first.id, first.images, first.prompt) == ("7", str(tmp_path / "a.png"), "Où?")
    assert first.metadata == {"Task": "x"} and second.images[0].frames == 4


@pytest.mark.parametrize(("encoding", "ending"), SAVED)
def test_training_records(tmp_path, encoding, ending):
    turns = [{"from": "Human", "value": "<image>\nOù?"}, {"From": "GPT", "value": "Ici", "weight": 1}]
    row = {"id": "07", "image": None, "Images": ["ocr\\é.png"], "conversations": turns, "extra": 1}
    (tmp_path / "ocr").mkdir()
    Image.new("CMYK", (4, 4)).save(tmp_path / "ocr" / nfd("é.PNG"), "TIFF")
    for text in (json.dumps([row], indent=1), f"\n{json.dumps(row)}\n\n"):
        (tmp_path / "data.json").write_text(text, encoding, newline=ending)
        (record,) = read_records(tmp_path / "data.json")
        assert record.source == "ocr" and [m["content"][-1]["text"] for m in record.messages] == [
            "Où?",
            "Ici",
        ]
        assert len(record.pictures) == 1 and not Examples([record], None, 9).missing()


@pytest.mark.parametrize(("encoding", "ending"), SAVED)
def test_configs(tmp_path, encoding, ending):
    text = (SHIPPED / "small.yaml").read_text().replace("in-ct", "IN-CT") + "\n\nnotes: été\nx-rate: &r 1\n"
    (path := tmp_path / "my config.YML").write_text(text, encoding, newline=ending)
    assert read_recipe(path) == read_recipe("small")
    changed = read_recipe(path, ["stages.0.name=1", "stages.0.data=~/a.json", "seed='3'"])
    assert (changed.stages[0].name, changed.seed) == ("1", 3) and changed.stages[0].data.is_absolute()
    quoted = read_recipe(path, ["trainer={bf16: 'false', save_steps: '7', run_name: '7'}"])
    assert quoted.trainer == {"bf16": False, "save_steps": 7, "run_name": "7"}
    with pytest.raises(InputError, match=r"(?s)sead: Extra.*start with x-"):
        read_recipe(path, ["sead=3"])
