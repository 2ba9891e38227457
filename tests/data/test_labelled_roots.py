"""What only a whole labelled data set shows: shifted names, and which of its images are masks."""

import shutil

import numpy as np
import pytest
from PIL import Image

import vlm_lens as vl
from vlm_lens.data import mask_folders
from vlm_lens.data.samples import as_samples
from vlm_lens.errors import InputError

NAMES = "road\ncar\nbus\n"


def write(root, names=NAMES, values=(0, 1, 2), layout="{split}/{kind}", kinds=("images", "masks")):
    root.mkdir(exist_ok=True)
    (root / "names.txt").write_text(names)
    for seed in range(16):
        split = "train" if seed < 8 else "val"
        mask = Image.fromarray(np.resize(np.uint8(values), (12, 12)))
        for kind, image in zip(kinds, (vl.testing.photo(12, 12, seed), mask), strict=True):
            folder = root / layout.format(split=split, kind=kind)
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{seed}.png")
    return root


def grey_palette():
    image = Image.new("P", (12, 12))
    image.putpalette([2, 2, 2])
    return image


@pytest.mark.parametrize(
    ("mask", "words"), [(Image.new("L", (12, 12), 3), "has no name"), (grey_palette(), "palette of greys")]
)
@pytest.mark.parametrize("sizes", [(2, 2), (2, None), (None, 2)])
@pytest.mark.parametrize("cover", [0, 5])
def test_no_subset_hides_the_one_mask_that_puts_the_rest_in_doubt(tmp_path, mask, words, sizes, cover):
    write(tmp_path)
    for name in ("train/masks/5.png", "val/masks/13.png"):
        sound = (tmp_path / name).read_bytes()
        mask.save(tmp_path / name)
        with pytest.raises(InputError, match=words):
            mask_folders(tmp_path).subset(*sizes, cover=cover)
        (tmp_path / name).write_bytes(sound)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("values", "cause"), [((1, 2), "count from 1"), ((0, 1), "is a title")])
def test_counted_names_must_be_borne_out_at_both_ends(tmp_path, values, cause):
    with pytest.raises(InputError, match=cause):
        mask_folders(write(tmp_path, values=values))
    for names in ("0 road\n1 car\n2 bus", "__background__\ncar\nbus"):
        assert mask_folders(write(tmp_path, names, values)).fit[0].concepts == set(values)


def ids(folder):
    return sorted(sample.id for sample in as_samples(folder)[0])


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "set/{kind}"])
@pytest.mark.parametrize(
    "kinds", [("images", "masks"), ("Photos", "Annotations"), ("JPEGImages", "SegmentationClass")]
)
def test_a_root_of_mask_folders_gives_only_its_photos(tmp_path, layout, kinds):
    found = ids(write(tmp_path, layout=layout, kinds=kinds))
    assert len(found) == 16 and all(kinds[0] in name for name in found)
    assert ids(tmp_path / layout.format(split="val", kind=kinds[1]))  # named outright, masks are read


def test_a_coco_root_gives_only_its_photos(tmp_path):
    root = vl.testing.write_coco(tmp_path / "coco", 2, 1)
    photos = [f"train2017/{0:012}.jpg", f"train2017/{1:012}.jpg", f"val2017/{2:012}.jpg"]
    shutil.copytree(root / "annotations/panoptic_val2017", root / "stuff_val2017_pixelmaps")
    assert ids(root) == photos
    assert ids(tmp_path) == [f"coco/{name}" for name in photos]
    with pytest.raises(InputError, match=r"No photos.*masks of COCO"):
        ids(root / "annotations")


@pytest.mark.parametrize(
    "names",
    [
        ["masks/1.png", "no_masks/1.png"],
        ["images/wine.png", "labels/merlot.png"],
        ["panoptic_figures/a.png", "b.png"],
    ],
)
def test_a_folders_name_alone_hides_no_photo(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        vl.testing.photo().save(tmp_path / name)
    assert ids(tmp_path) == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        ["train2017/x.jpg", "annotations/train2017/x.png"],
        ["images/a_1.png", "masks/a_1_mask.png"],
        ["images/a_1.png", "labels/mask_a_1.png"],
    ],
)
def test_masks_under_other_names_are_no_photos(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        vl.testing.photo().save(tmp_path / name)
    assert ids(tmp_path) == names[:1]


@pytest.mark.parametrize("text", ['["road", "car", "bus"]', '{"names": ["road", "car", "bus"]}'])
def test_a_json_list_of_names_is_checked_as_lines_are(tmp_path, text):
    (write(tmp_path, values=(1, 2)) / "names.json").write_text(text)
    with pytest.raises(InputError, match="count from 1"):
        mask_folders(tmp_path, tmp_path / "names.json")


def test_a_first_name_that_is_void_must_be_the_background(tmp_path):
    with pytest.raises(InputError, match="0 is void, but it is 'road'"):
        mask_folders(write(tmp_path), void=[0, 255])
    for names in ("1 car\n2 bus", "background\ncar\nbus"):
        assert mask_folders(write(tmp_path, names), void=[0, 255]).concepts == ("car", "bus")
