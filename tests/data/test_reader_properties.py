"""Seeded properties of the readers: what was written is read back, and damage gives one of our errors."""

import copy
import csv
import io
import json
from contextlib import suppress

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from test_data_coco import VAL, compressed, write_shapes
from test_photo_forms import CLEAN, STORED, encoded, tag

import vlm_lens as vl
from vlm_lens.data.labelled.names import read_names
from vlm_lens.data.photos import check_photo, load_photo
from vlm_lens.data.preflight import checked_samples
from vlm_lens.data.samples import as_samples
from vlm_lens.errors import InputError, PhotoError
from vlm_lens.paradigms.training.conversations import read_records
from vlm_lens.paradigms.training.recipe import SHIPPED, read_recipe

pytestmark = pytest.mark.filterwarnings("ignore")
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SEEDS = st.integers(0, 10**6)
SAVED = st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r"]))
ODD = [None, True, -1, 0, 1.5, 10**30, float("inf"), float("nan"), "", "x", "7", "\0", "a" * 5000, "\ud800"]
ODD += [[], [[]], [None], ["x"], {}, {"a": 1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@seeded
@given(SEEDS, st.integers(1, 8), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.sampled_from("LPI"))
def test_a_mask_lies_on_its_photo_however_both_were_stored(folder, seed, turn, height, width, stored, mode):
    classes = np.random.default_rng(seed).integers(0, 9, (height, width), np.uint8)
    values = STORED[turn](classes) if stored else classes
    mask = Image.fromarray(values.astype(np.uint16)) if mode == "I" else Image.fromarray(values).convert(mode)
    for split in ("train", "val"):
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(STORED[turn](classes)).save(folder / split / "images/a.png", exif=tag(turn))
        mask.save(folder / split / "masks/a.png")
    photo = vl.data.mask_folders(folder, list("abcdefghi"), drawn_on="stored" if stored else "upright").fit[0]
    assert np.array_equal(photo.mask(), classes) and np.array_equal(photo.image().getchannel(0), classes)


@seeded
@given(SEEDS, st.floats(0, 1))
def test_run_lengths_are_read_back(folder, seed, share):
    mask = np.random.default_rng(seed).random((6, 8)) < share
    write_shapes(folder, "instances", ["cat"], [(0, compressed(mask))])
    assert np.array_equal(vl.data.coco_instances(folder).fit[0].mask() == 0, mask)


NAME = st.text(st.sampled_from("abÉ猫 ,;'\"-7"), min_size=1, max_size=8).map(lambda text: f"x{text}".strip())


@seeded
@given(st.dictionaries(st.integers(0, 999), NAME, min_size=1, max_size=5), st.sampled_from(",;\t"), SAVED)
def test_name_tables_are_read_back(folder, names, delimiter, saved):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [("ID", "Name"), *names.items()]
    )
    for file, content in (("names.csv", text.getvalue()), ("names.json", json.dumps(names, indent=1))):
        (folder / file).write_text(content, saved[0], newline=saved[1])
        assert read_names(folder / file) == names


@seeded
@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4), SAVED, st.integers(1, 3))
def test_prompts_are_read_back(folder, prompts, saved, gap):
    lines = [json.dumps({"images": [], "prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    (folder / "a.jsonl").write_text(("\n" * gap).join(lines), saved[0], newline=saved[1])
    assert [sample.prompt for sample in as_samples(folder / "a.jsonl")[0]] == prompts


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"])
@seeded
@given(seed=SEEDS, changes=st.integers(1, 6))
def test_a_damaged_photo_is_read_or_can_be_skipped(form, seed, changes):
    random = np.random.default_rng(seed)
    content = np.frombuffer(encoded(CLEAN, form, exif=tag(6)), np.uint8).copy()
    content[random.integers(0, 150, changes)] = random.integers(0, 256, changes)
    with pytest.MonkeyPatch.context() as patch, suppress(PhotoError):
        patch.setattr(vl.limits, "pixels", 10**6)
        check_photo(content.tobytes())
        assert load_photo(content.tobytes()).mode == "RGB"


def places(node, path=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(*path, key), *places(node[key], (*path, key))]]


def assert_damage_is_named(document, file, read, dump=json.dumps):
    """With any one value replaced or removed, the file is read or refused with an InputError."""
    file.write_text(dump(document))
    read()

    @settings(seeded, max_examples=150)
    @given(st.sampled_from(places(document)), st.sampled_from([*ODD, ...]))
    def check(place, value):
        node = changed = copy.deepcopy(document)
        for key in place[:-1]:
            node = node[key]
        node.pop(place[-1]) if value is ... else node.__setitem__(place[-1], value)
        file.write_text(dump(changed))
        with suppress(InputError):
            read()

    check()


def test_damaged_panoptic_labels(tmp_path):
    file = vl.testing.write_coco(tmp_path, 1, 1) / VAL
    document = json.loads(file.read_text())
    assert_damage_is_named(document, file, lambda: vl.data.coco_panoptic(tmp_path).validate())


def test_damaged_instance_labels(tmp_path):
    shapes = [[[1, 1, 4, 1, 4, 4]], {"size": [6, 8], "counts": [42, 6]}, compressed(np.eye(6, 8))]
    write_shapes(tmp_path, "instances", ["cat"], [(0, shape) for shape in shapes])
    file = tmp_path / "instances_val2017.json"
    document = json.loads(file.read_text())
    assert_damage_is_named(document, file, lambda: vl.data.coco_instances(tmp_path).validate())


def test_damaged_names(tmp_path):
    document, file = {"categories": [{"id": 1, "name": "sky"}, {"id": 2, "name": "cat"}]}, tmp_path / "a.json"
    assert_damage_is_named(document, file, lambda: read_names(file))


def test_damaged_prompts(tmp_path, gemma):
    CLEAN.save(tmp_path / "a.png")
    turn = {"role": "user", "content": [{"type": "image", "path": "a.png"}, {"type": "text", "text": "Hi"}]}
    document = [
        {"id": 1, "images": ["a.png"], "prompt": "Hi", "answer": "A", "metadata": {}},
        {"messages": [turn]},
    ]
    file = tmp_path / "a.json"

    def read():
        for sample in checked_samples(file, check=gemma.adapter.check_prompt)[0]:
            gemma.adapter.prepare(sample)

    assert_damage_is_named(document, file, read)


def test_damaged_training_records(tmp_path):
    turns = [{"from": "human", "value": "<image>Hi"}, {"from": "gpt", "value": "A"}]
    document, file = (
        [{"id": 1, "image": ["a/b.png"], "conversations": turns, "source": "a"}],
        tmp_path / "a.json",
    )
    assert_damage_is_named(document, file, lambda: read_records(file))


def test_damaged_configs(tmp_path):
    document, file = yaml.safe_load((SHIPPED / "small.yaml").read_text()), tmp_path / "a.yaml"
    assert_damage_is_named(document, file, lambda: read_recipe(file), yaml.safe_dump)
