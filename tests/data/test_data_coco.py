"""COCO Panoptic, instances and stuff: as downloaded, as people edit them, and with faults."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from vlm_lens.data.labelled.instances import coco_instances
from vlm_lens.data.labelled.panoptic import coco_panoptic
from vlm_lens.data.labelled.subsets import choose_subset
from vlm_lens.errors import InputError
from vlm_lens.testing.coco import CATEGORIES, write_coco

SHARED = Path(__file__).parents[3] / "shared"
VAL = "annotations/panoptic_val2017.json"
FIRST_HELDOUT = "000000000008"


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "my coco")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_masks_lie_on_their_shapes(root):
    data = coco_panoptic(root).validate()
    assert data.concepts == ("red square", "yellow disc", "white triangle", "sky", "grass")
    assert repr(data) == "LabelledData(COCO Panoptic: 5 concepts, 8 photos to fit, 4 held out)"
    assert [photo.id for photo in data.heldout] == [f"val2017/{id}" for id in range(8, 12)]
    for photo in data.fit:
        pixels, mask = np.asarray(photo.image()), photo.mask()
        assert set(np.unique(mask)) == {-1, *photo.concepts} and len(photo.concepts) == 4
        for concept in photo.concepts:
            assert np.abs(np.median(pixels[mask == concept], 0) - CATEGORIES[concept][2]).max() < 15


def test_zips_as_downloaded(root, tmp_path):
    expected, zips = coco_panoptic(root).fingerprint(), tmp_path / "zips"
    for split in ("train2017", "val2017"):
        shutil.make_archive(zips / split, "zip", root, split)
        masks = root / "annotations" / f"panoptic_{split}"
        shutil.make_archive(masks, "zip", masks.parent, masks.name)
        shutil.rmtree(masks)
    shutil.make_archive(zips / "panoptic_annotations_trainval2017", "zip", root, "annotations")
    assert coco_panoptic(zips).validate().fingerprint() == expected
    assert coco_panoptic(root).fingerprint() == expected  # only the outer zip is unpacked
    assert coco_panoptic(shutil.make_archive(tmp_path / "all", "zip", root)).fingerprint() == expected
    (zips / "val2017.zip").write_bytes((zips / "val2017.zip").read_bytes()[:999])
    with pytest.raises(InputError, match=r"val2017\.zip can't be opened as a zip"):
        coco_panoptic(zips)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_people_save_it(root, encoding):
    expected, document = coco_panoptic(root).fingerprint(), json.loads((root / VAL).read_text())
    for category in document["categories"]:
        category |= {
            "id": str(500 - category["id"]),
            "name": f" {category['name']}".upper().replace(" ", "\xa0"),
            "note": "é",
        }
    for annotation in document["annotations"]:
        annotation["image_id"] = f"{annotation['image_id']:012}"
        for segment in annotation["segments_info"]:
            segment |= {"id": str(segment["id"]), "category_id": 500.0 - segment["category_id"]}
    document["images"].reverse()
    (root / VAL).write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    for path in (root / VAL).with_suffix("").iterdir():
        Image.open(path).convert("P", palette=Image.Palette.ADAPTIVE).save(path)
    (root / "images").mkdir()
    (root / "val2017").rename(root / "images/val2017")
    assert coco_panoptic(root).fingerprint() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: d["annotations"][0]["segments_info"].pop(),
            r"8\.png has segment \d+, which the JSON lacks",
        ),
        (
            lambda d: d["annotations"][0]["segments_info"].append({"id": 5, "category_id": 1}),
            "lacks segment 5",
        ),
        (lambda d: d["categories"].pop(), "uses category_id 193"),
        (lambda d: d["categories"][0].update(name=None), "a category has no name"),
        (lambda d: d["images"].pop(), "uses image_id 11"),
        (lambda d: d["annotations"].pop(), "no annotation for 1 of its images"),
        (lambda d: d["annotations"].append(d["annotations"][0]), "photo 8 .* twice"),
        (lambda d: d["categories"].append({"id": 1, "name": "cat"}), "category id 1 twice"),
        (lambda d: d["annotations"][0].pop("segments_info"), "an entry has no 'segments_info'"),
    ],
)
def test_faults_in_the_json_are_named(root, change, message):
    edit(root / VAL, change)
    with pytest.raises(InputError, match=message):
        coco_panoptic(root).validate()


def test_faulty_files_are_named_or_skipped(root):
    Image.new("RGB", (30, 20)).save(root / f"val2017/{FIRST_HELDOUT}.jpg")
    (root / "train2017/000000000001.jpg").write_bytes(
        (root / "train2017/000000000001.jpg").read_bytes()[:900]
    )
    with pytest.raises(InputError, match=r"(?s)2 of 12 .*01\.jpg.*val2017/8 is 80x80, but .* is 30x20"):
        coco_panoptic(root).validate()
    (root / "train2017/000000000002.jpg").unlink()
    with pytest.raises(InputError, match=r"02\.jpg is missing"):
        coco_panoptic(root).validate()
    data = coco_panoptic(root).validate(skip_unreadable=True)
    assert set(data.skipped) == {"train2017/1", "train2017/2", "val2017/8"}
    assert (len(data.fit), len(data.heldout)) == (6, 3)
    shutil.rmtree(root / "val2017")
    with pytest.raises(InputError, match="a split has no others"):
        coco_panoptic(root).validate(skip_unreadable=True)
    with pytest.raises(InputError, match=r"Found no panoptic_train2017\.json"):
        coco_panoptic(root / "train2017")


def test_the_same_pixels_in_both_splits_are_refused(root):
    data = coco_panoptic(root)
    data.check_disjoint([data.fit[0].fingerprint()])
    with pytest.raises(InputError, match="val2017/9 is a photo that a transport was fitted on"):
        data.check_disjoint([data.heldout[1].fingerprint()])
    data.fit[2].image().save(root / f"val2017/{FIRST_HELDOUT}.jpg", format="PNG")
    assert coco_panoptic(root).fingerprint() != data.fingerprint()
    with pytest.raises(InputError, match="val2017/8 is the fitting photo train2017/2"):
        coco_panoptic(root).validate()


def test_the_fingerprint_follows_the_labels(root):
    before = coco_panoptic(root).fingerprint()
    edit(root / VAL, lambda d: d["annotations"][0]["segments_info"][0].update(category_id=193))
    assert coco_panoptic(root).fingerprint() != before


def test_subsets_cover_rare_concepts_and_nest():
    concepts = {str(id): {0, 1 + id % 3} | ({id} if id % 100 == 99 else set()) for id in range(1000)}
    rare = {str(id) for id in range(99, 1000, 100)}
    small, large = choose_subset(concepts, 14, 0, 5), choose_subset(concepts, 50, 0, 5)
    assert len(small) == 14 and len(large) == 50 and rare < small < large
    assert (
        choose_subset(dict(reversed(concepts.items())), 50, 0, 5)
        == large
        != choose_subset(concepts, 50, 1, 5)
    )
    assert not rare <= choose_subset(concepts, 50, 0, 0)


def test_subsets_need_no_photo_or_mask(root):
    for path in [*root.rglob("*.jpg"), *root.rglob("*.png")]:
        path.unlink()
    data = coco_panoptic(root).subset(fit=2, heldout=99)
    assert len(data.fit) == 2 and len(data.heldout) == 4
    assert data.fit[0].concepts | data.fit[1].concepts == set(range(5))


def write_shapes(root, kind, names, shapes):
    """The same shapes on an 8 by 6 photo of each split."""
    for shade, split in enumerate(("train2017", "val2017")):
        (root / split).mkdir(exist_ok=True)
        Image.new("L", (8, 6), shade).save(root / split / "a.png")
        document = {
            "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}],
            "categories": [{"id": id, "name": name} for id, name in enumerate(names)],
            "annotations": [{"image_id": 1, "category_id": id, "segmentation": s} for id, s in shapes],
        }
        (root / f"{kind}_{split}.json").write_text(json.dumps(document))


def compressed(mask):
    return {"size": mask.shape, "counts": rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()}


def test_polygons_crowds_and_stuff(tmp_path):
    small, large = [[1, 1, 2, 1, 2, 2, 1, 2]], [[0, 0, 1, 1], [0, 0, 4, 0, 4, 3, 0, 3]]
    crowd = {"size": [6, 8], "counts": [42, 6]}
    write_shapes(tmp_path, "instances", ["cat", "dog", "person"], [(0, small), (1, large), (2, crowd)])
    rows = np.arange(6)[:, None].repeat(8, 1)
    write_shapes(tmp_path, "stuff", ["sky", "other"], [(0, compressed(rows < 1)), (1, compressed(rows > 0))])
    data = coco_instances(tmp_path).validate()
    assert data.concepts == ("cat", "dog", "person", "sky") and data.fit[0].concepts == {0, 1, 2, 3}
    expected = np.where(rows < 1, 3, -1)
    expected[:3, :4], expected[1, 1], expected[:, 7] = 1, 0, 2
    assert data.heldout[0].mask().tolist() == expected.tolist()
    assert coco_instances(tmp_path, kinds="stuff").concepts == ("sky",)
    edit(tmp_path / "stuff_val2017.json", lambda d: d["images"].append(d["images"][0] | {"id": 2}))
    with pytest.raises(InputError, match="list different photos"):
        coco_instances(tmp_path)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([], "a box is not enough"),
        ({"size": [6, 8], "counts": [4, 400]}, "don't make a 8x6 mask"),
        ({"size": [6, 8], "counts": "44"}, "don't make a 8x6 mask"),
        ({"size": [8, 6], "counts": [42, 6]}, "don't make a 8x6 mask"),
        ([[0, 0, 1e12, 0, 3, 3]], "far outside"),
    ],
)
def test_faulty_shapes_are_named(tmp_path, shape, message):
    write_shapes(tmp_path, "instances", ["cat"], [(0, shape)])
    with pytest.raises(InputError, match=f"faulty shape for a.png: .*{message}"):
        coco_instances(tmp_path).validate()


@pytest.mark.skipif(not (SHARED / "coco-sample").exists(), reason="needs real COCO files in ../shared")
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_real_coco():
    from pycocotools.coco import COCO

    root, labels = SHARED / "coco-sample", SHARED / "inputs/coco-instances"
    data, document = coco_panoptic(root), json.loads((root / VAL).read_text())
    assert (len(data.concepts), len(data.fit), len(data.heldout)) == (133, 200, 102)
    index = {category["id"]: data.concepts.index(category["name"]) for category in document["categories"]}
    photos = {photo.id: photo for photo in data.heldout}
    for annotation in document["annotations"][::8]:
        segments = annotation["segments_info"]
        areas = np.bincount([index[s["category_id"]] for s in segments], [s["area"] for s in segments], 133)
        mask = photos[f"val2017/{annotation['image_id']}"].mask()
        assert np.bincount(mask[mask >= 0], minlength=133).tolist() == areas.tolist()

    assert len(coco_instances(root, labels).concepts) == 171
    for kind in ("instances", "stuff"):
        coco = COCO(labels / f"{kind}_val2017.json")
        for photo in coco_instances(root, labels, kinds=kind).heldout[::8]:
            shapes = coco.imgToAnns[int(photo.id.split("/")[1])]
            covered = sum(coco.annToMask(shape) for shape in shapes if shape["category_id"] != 183)
            assert ((photo.mask() >= 0) == (covered > 0)).all()
