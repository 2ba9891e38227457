"""Held-out photos that are resized or recompressed copies of fitting photos."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

import vlm_lens as vl
from vlm_lens.data.photos import copies
from vlm_lens.data.photos.copies import find_copies, find_signed_copies, make_thumbnails, signature
from vlm_lens.errors import InputError

SITE = "blocks.1.hook_visual"


def saved(photo, form="JPEG", **options):
    photo.save(file := io.BytesIO(), form, **options)
    return vl.data.load_photo(file.getvalue())


CHANGES = {
    "jpeg": lambda photo: saved(photo, quality=40),
    "webp": lambda photo: saved(photo, "WEBP"),
    "half": lambda photo: saved(photo.resize((photo.width // 2, photo.height // 2))),
    "square": lambda photo: saved(photo.resize((224, 224))),
    "double": lambda photo: photo.resize((photo.width * 2, photo.height * 2), Image.Resampling.NEAREST),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_copy_is_traced_to_its_original(change):
    photos = [
        *(sample.images for sample in vl.data.example_photos()),
        vl.testing.photo(),
        vl.testing.photo(seed=1),
    ]
    changed = list(map(CHANGES[change], photos))
    found = find_copies(list(map(make_thumbnails, changed)), [b"", *map(make_thumbnails, photos)])
    assert found == {n: n + 1 for n in range(len(photos))}
    assert find_signed_copies(list(map(signature, changed)), ["", *map(signature, photos[1:])]) == {
        1,
        2,
        3,
        4,
        5,
    }


def test_a_transport_stores_too_little_to_show_its_photos(gemma):
    transport = vl.fit_transport(gemma, [vl.testing.photo()], "ridge", SITE, progress=False)
    (stored,) = transport.meta["signatures"]
    assert len(base64.b64decode(stored)) == 2 * 19


def disc(colour, x=20):
    photo = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(photo).ellipse((x, 30, x + 24, 54), fill=colour)
    return photo


def test_different_photos_are_no_copies(tmp_path):
    scenes = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path, 60, 60))
    assert scenes.validate().skipped == {}
    blotches = [make_thumbnails(vl.testing.photo(seed=seed)) for seed in range(400)]
    assert find_copies(blotches[:200], blotches[200:]) == {}
    signed = list(map(copies.sign_thumbnails, blotches))
    assert find_signed_copies(signed[:200], signed[200:]) == set()
    # The second is as bright as the first, and the third lies a little further right.
    first, *others = map(make_thumbnails, [disc((200, 60, 60)), disc((60, 130, 60)), disc((200, 60, 60), 24)])
    assert find_copies(others, [first]) == {}
    flat = [make_thumbnails(Image.new("RGB", (40, 40), (shade,) * 3)) for shade in (100, 101)]
    assert find_copies(flat[:1], flat[1:]) == {}


def test_the_tree_finds_what_comparing_every_pair_does():
    random = np.random.default_rng(0)
    originals = random.integers(40, 216, (60, copies.SIDE**2 + 3 * copies.COLOUR_SIDE**2))
    changed = originals + np.array([random.integers(-n, n + 1, originals.shape[1]) for n in range(60)]) // 3
    changed[::3, -1] += 20
    grey = copies.SIDE**2
    expected = {
        i: j
        for i, a in enumerate(changed)
        for j, b in enumerate(originals)
        if np.corrcoef(a[:grey], b[:grey])[0, 1] >= copies.MIN_CORRELATION
        and np.abs(a - b)[grey:].max() <= copies.MAX_COLOUR_CHANGE
    }
    texts = [[row.tobytes() for row in rows.astype(np.uint8)] for rows in (changed, originals)]
    assert 10 < len(expected) < 50 and find_copies(*texts) == expected


@pytest.fixture
def root(tmp_path):
    return vl.testing.write_coco(tmp_path / "coco", fit=3, heldout=3)


def test_a_copy_is_refused_or_left_out(root):
    original = vl.data.coco_panoptic(root).fit[1].image()
    original.reduce(2).resize(original.size).save(root / f"val2017/{4:012}.jpg", quality=60)
    data = vl.data.coco_panoptic(root)
    for check in (data.check_disjoint, data.validate, lambda: data.validate(skip_unreadable=True)):
        with pytest.raises(InputError, match="val2017/4 is a near copy of the fitting photo train2017/1"):
            check()
    kept = data.validate(skip_copies=True)
    assert [photo.id for photo in kept.heldout] == ["val2017/3", "val2017/5"]
    assert list(kept.skipped) == ["val2017/4"] and len(kept.fit) == 3


def test_a_transport_knows_copies_of_its_photos(gemma, root, tmp_path):
    data = vl.data.coco_panoptic(root)
    photos = [CHANGES["square"](data.heldout[0].image()), data.heldout[1].image()]
    vl.fit_transport(gemma, photos, "ridge", SITE, progress=False).save(tmp_path / "ridge.safetensors")
    transport = vl.load_transport(tmp_path / "ridge.safetensors")
    with pytest.raises(
        InputError, match="val2017/3 is a near copy of a photo that a transport was fitted on"
    ):
        data.validate(transports=[transport])
    assert list(data.validate(skip_copies=True, transports=[transport]).skipped) == ["val2017/3", "val2017/4"]
    del transport.meta["signatures"]  # as in files of the first release
    assert list(data.validate(skip_copies=True, transports=[transport]).skipped) == ["val2017/4"]


def test_a_study_holds_out_no_copy_of_a_given_transports_photos(gemma, root, tmp_path):
    data = vl.data.coco_panoptic(root)
    transport = vl.fit_transport(
        gemma, [CHANGES["jpeg"](data.heldout[0].image())], "ridge", SITE, progress=False
    )
    options = {"sites": SITE, "controls": "none", "min_photos": 1, "progress": False}
    options["transports"] = {"given": transport, "own": "ridge"}
    with pytest.raises(InputError, match="val2017/3 is a near copy"):
        vl.dissect(gemma, data, tmp_path / "refused", **options)
    with pytest.warns(UserWarning, match="or copies were left out"):
        study = vl.dissect(gemma, data, tmp_path / "study", skip_copies=True, **options)
    assert study.meta["heldout_photos"] == 2 and list(study.meta["skipped"]) == ["val2017/3"]
    assert study.transport("own").meta["signatures"] == sorted(photo.signature() for photo in data.fit)
    del transport.meta["signatures"]
    with pytest.warns(UserWarning, match="'given' knows its fitting photos only by their exact pixels"):
        vl.dissect(gemma, data, tmp_path / "earlier", **options)
