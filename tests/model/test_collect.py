"""`model.collect` stores what the model computed, says what each row is, and loses no finished sample."""

import errno
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.errors import FileFormatError, InputError, SiteError
from vlm_lens.model.collecting import CollectingLoop
from vlm_lens.results.activations import array, writing

STREAM = "blocks.1.hook_resid_post"
VISUAL = "blocks.1.hook_visual"
TOWER = "vision_encoder.encoder_layers.1.hook_resid_post"
EDGES = ["x0", "y0", "x1", "y1"]


def collect(model, data, sites, out, **options):
    return model.collect(data, sites, out, **{"progress": False, **options})


def assert_same(found, expected):
    assert found.sites == expected.sites
    pd.testing.assert_frame_equal(found.samples, expected.samples)
    for site in expected:
        np.testing.assert_allclose(found[site], expected[site], atol=1e-5)
        pd.testing.assert_frame_equal(*(one.index(site).drop(columns="box") for one in (found, expected)))


@pytest.fixture(scope="module")
def whole(tiny, samples, tmp_path_factory):
    return collect(tiny("gemma3"), samples, [STREAM, TOWER], tmp_path_factory.mktemp("whole"))


@pytest.fixture
def passes(gemma):
    """A number for each sample that enters the model. It isn't a hook, which would keep a run from resuming."""
    seen = []
    follow = gemma.runner._follow_forward
    gemma.runner._follow_forward = lambda engine, batch, kept: (
        seen.extend([1] * len(batch)),
        follow(engine, batch, kept),
    )
    yield seen
    del gemma.runner._follow_forward


def test_rows_are_the_cache_and_the_index_describes_them(family, samples, tmp_path):
    stream = family.sites.select("blocks.*.hook_resid_post")[-1].name
    visual = family.sites.select("blocks.*.hook_visual")[-1].name
    stored = collect(family, samples[:2], [stream, visual], tmp_path, batch_size=2)
    for sample in samples[:2]:
        batch = family.prepare(sample)
        _, cache = family.run_with_cache(batch, names_filter=[stream, visual])
        index = stored.index(stream)
        mine = index["sample"] == sample.id
        np.testing.assert_allclose(stored[stream][mine], cache[stream][0].detach(), atol=1e-4)
        assert index["token_id"][mine].tolist() == batch.inputs["input_ids"][0].tolist()
        assert index["role"][mine].tolist() == [vl.ROLES[role] for role in batch.roles[0]]
        assert set(index["task"][mine]) == {sample.metadata["task"]}
        index = stored.index(visual)
        mine = index["sample"] == sample.id
        (patches,) = batch.patches(visual)
        np.testing.assert_allclose(stored[visual][mine], cache[visual][0].detach()[patches.used], atol=1e-4)
        np.testing.assert_array_equal(index[EDGES][mine], patches.boxes[patches.used])
        np.testing.assert_array_equal(np.stack(index["box"][mine]), patches.boxes[patches.used])


def test_tokens_are_chosen_and_pooled(gemma, samples, whole, tmp_path):
    index = whole.index(STREAM)
    text = collect(
        gemma, samples, {STREAM: "text", TOWER: "image"}, tmp_path / "text", pool="mean", batch_size=4
    )
    words = index[index["role"] == "prompt"]
    assert "picture" in "".join(words["token"][words["sample"] == "a"])
    means = [whole[STREAM][rows.index].mean(0) for _, rows in words.groupby("sample")]
    np.testing.assert_allclose(text[STREAM], means, atol=1e-5)
    assert text.index(STREAM)["sample"].tolist() == list("abcd")
    assert set(text.index(TOWER)["role"]) == {"image"}

    grid = collect(gemma, samples, [TOWER, VISUAL], tmp_path / "grid", pool="grid", batch_size=4)
    fine = whole.index(TOWER).query("sample == 'a'")
    assert len(grid[TOWER]) == len(grid[VISUAL]) == (index["role"] == "image").sum() < len(whole[TOWER])
    for row, cell in grid.index(TOWER).query("sample == 'a'").iterrows():
        inside = fine[(fine.x0 + fine.x1).between(2 * cell.x0, 2 * cell.x1)]
        inside = inside[(inside.y0 + inside.y1).between(2 * cell.y0, 2 * cell.y1)]
        np.testing.assert_allclose(grid[TOWER][row], whole[TOWER][inside.index].mean(0), atol=1e-5)


def test_heads_replies_and_edits(gemma, samples, tmp_path):
    heads = collect(gemma, samples[:1], "blocks.0.attn.hook_z", tmp_path / "z", tokens="last")
    assert heads["blocks.0.attn.hook_z"].shape[:2] == (1, gemma.adapter.text_config.num_attention_heads)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4}
    reply = collect(gemma, samples[:1], STREAM, tmp_path / "reply", tokens="generated", generate=settings)
    said = gemma.hf_model.generate(**gemma.prepare(samples[0]).generation_inputs, **settings, do_sample=False)
    assert reply.index()["token_id"].tolist() == said[0, -4:-1].tolist()
    zero = vl.edit(VISUAL)(lambda x, ctx: x * 0)
    edited = collect(gemma, samples[:1], VISUAL, tmp_path / "edited", edits=[zero])
    assert not edited[VISUAL][:].any() and edited.meta["edits"]


def test_a_patch_takes_the_label_of_most_of_its_pixels(gemma, tmp_path):
    regions = np.random.default_rng(0).integers(0, 3, (8, 8)).repeat(8, 0).repeat(8, 1)
    regions[::3] = np.where(regions[::3] == 2, 0, regions[::3])  # no ties
    regions[1::5] = np.where(regions[1::5] == 1, 2, regions[1::5])
    labels = {"=cat": regions == 0, "dog": torch.tensor(regions == 1), "weight": 3}
    data = [vl.Sample(vl.testing.photo(64, 64), labels=labels), vl.Sample(vl.testing.photo(), labels="plain")]
    stored = collect(gemma, data, [TOWER, STREAM], tmp_path)
    index = stored.index(TOWER)
    for _, row in index[index["weight"] == 3].iterrows():
        x0, y0, x1, y1 = map(round, row["box"])
        counts = np.bincount(regions[y0:y1, x0:x1].ravel(), minlength=3)
        if counts.argmax() == 2:
            assert pd.isna(row["label"]) and pd.isna(row["cover"])
        else:
            assert row["label"] == ["=cat", "dog"][counts.argmax()]
            assert row["cover"] == pytest.approx(counts.max() / counts.sum())
    assert set(index["label"].dropna()) == {"=cat", "dog", "plain"}
    assert stored.index(STREAM).query("role != 'image' and weight == 3")["label"].isna().all()
    assert list(stored.samples["masks"][0]) == ["=cat", "dog"]


def test_labelled_data_gives_labels_and_splits(gemma, tmp_path):
    vl.testing.write_coco(tmp_path / "coco", fit=2, heldout=1)
    data = vl.data.coco_panoptic(tmp_path / "coco")
    stored = collect(gemma, data, TOWER, tmp_path / "acts")
    assert stored.samples["split"].tolist() == ["fit", "fit", "heldout"]
    assert stored.samples["pixel_hashes"][2].tolist() == [data.heldout[0].fingerprint()]
    assert set() < set(stored.index()["label"].dropna()) <= set(data.concepts)
    assert [sample.id for sample in data.samples("heldout")] == [data.heldout[0].id]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_models_precision_is_kept_to_the_bit(dtype, samples, tmp_path):
    hf_model, processor = vl.testing.tiny("llava")
    model = vl.wrap(hf_model.to(dtype), processor)
    stored = collect(model, samples[:1], STREAM, tmp_path)
    _, cache = model.run_with_cache(model.prepare(samples[0]), names_filter=[STREAM])
    assert stored[STREAM].stored_dtype == dtype and torch.equal(stored[STREAM].tensor(), cache[STREAM][0])
    np.testing.assert_array_equal(stored[STREAM], cache[STREAM][0].detach().float())


@pytest.mark.parametrize("links", [True, False])
def test_large_records_are_linked_or_copied_and_read_alike(
    links, gemma, samples, whole, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "SMALL", 0)
    monkeypatch.setattr(writing, "MOST_EXTRA", 99)
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    stored = collect(gemma, samples, [STREAM, TOWER], tmp_path)
    assert len(list(tmp_path.glob("rows-*/*.safetensors"))) == 4 and not list(tmp_path.glob(".*"))
    assert_same(stored, whole)
    rows = stored[STREAM]
    plain = np.asarray(whole[STREAM])
    picks = np.random.default_rng(0).integers(-len(plain), len(plain), 50)
    keys = [3, -1, slice(None, None, -7), slice(5, 5), [], picks, picks.reshape(5, 10), plain[:, 0] > 0]
    for key in [*keys, (3, 1), (slice(9), [1, 2]), ([1, 70], [2, 3]), (..., 2), (picks, slice(2))]:
        np.testing.assert_array_equal(rows[key], plain[key], strict=True)
    for key in (len(plain), [0.5], np.ones(3, bool)):
        with pytest.raises(IndexError):
            rows[key]


def test_batches_and_data_sets_give_each_row_once(whole, monkeypatch):
    monkeypatch.setattr(array, "WINDOW_BYTES", 4000)
    image = whole.index(STREAM)["role"] == "image"
    plain = torch.tensor(whole[STREAM][image])
    assert torch.equal(torch.cat([*whole.batches(STREAM, 7, shuffle=False, rows=image)]), plain)
    first, again, other = ([*whole.batches(STREAM, 7, seed=seed, rows=image)] for seed in (0, 0, 1))
    assert {len(batch) for batch in first[:-1]} == {7}
    assert torch.equal(torch.cat(first), torch.cat(again)) and not torch.equal(first[0], other[0])
    assert sorted(torch.cat(first).tolist()) == sorted(plain.tolist())
    dataset = pickle.loads(pickle.dumps(whole.dataset(STREAM, rows=image)))
    assert torch.equal(torch.cat([*torch.utils.data.DataLoader(dataset, 5)]), plain)
    assert torch.equal(dataset[2], plain[2])


def test_the_remote_path_stores_the_same(gemma, samples, whole, tmp_path):
    remote = vl.wrap(gemma.hf_model, gemma.processor, remote="local")
    assert_same(collect(remote, samples, [STREAM, TOWER], tmp_path, batch_size=2), whole)


@pytest.mark.parametrize("room", [0, 2, 4, 5], ids=["at once", "midway", "at packing", "at the main file"])
def test_a_full_disk_loses_no_finished_sample(room, gemma, samples, whole, passes, tmp_path, monkeypatch):
    written = []

    def save(*arguments):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(save_file(*arguments))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Free some space"):
        patch.setattr("safetensors.torch.save_file", save)
        collect(gemma, samples, [STREAM, TOWER], tmp_path)
    with pytest.raises(FileFormatError, match="unfinished" if room else "No collection"):
        vl.load_activations(tmp_path)
    passes.clear()
    assert_same(collect(gemma, samples, [STREAM, TOWER], tmp_path, batch_size=3), whole)
    assert len(passes) == max(4 - room, 0)


def stopping(samples, count):
    yield from samples[:count]
    raise KeyboardInterrupt


def test_a_damaged_record_is_made_again(gemma, samples, whole, passes, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        collect(gemma, stopping(samples, 3), [STREAM, TOWER], tmp_path)
    next(tmp_path.rglob("000000001.safetensors")).write_bytes(b"cut")
    with pytest.raises(InputError, match="sample 1 was not the same"):
        collect(gemma, samples[::-1], [STREAM, TOWER], tmp_path)
    passes.clear()
    assert_same(collect(gemma, samples, [STREAM, TOWER], tmp_path), whole)
    assert len(passes) == 2


def test_the_same_call_returns_and_another_is_refused(gemma, samples, passes, tmp_path):
    first = collect(gemma, samples, STREAM, tmp_path)
    (tmp_path / "mine.txt").write_text("kept")
    assert_same(collect(gemma, samples, STREAM, tmp_path), first)
    assert len(passes) == 4
    for data, options in ((samples[:3], {}), (samples, {"pool": "mean"}), (samples, {"tokens": "text"})):
        with pytest.raises(InputError, match="overwrite"):
            collect(gemma, data, STREAM, tmp_path, **options)
    with pytest.raises(KeyboardInterrupt):
        collect(gemma, stopping(samples, 1), VISUAL, tmp_path, overwrite=True)
    assert_same(vl.load_activations(tmp_path), first)
    assert collect(gemma, samples, VISUAL, tmp_path, overwrite=True).sites == [VISUAL]
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "mine.txt").exists()
    for read in (first.index, lambda: first[STREAM][0]):  # and never the new collection's rows
        with pytest.raises(FileFormatError):
            read()


def test_unreadable_photos_are_skipped_and_named(gemma, samples, tmp_path):
    data = [tmp_path / "gone.jpg", samples[0], tmp_path / "lost.jpg", samples[0], tmp_path / "last.jpg"]
    with pytest.warns(UserWarning, match="3 unreadable"):
        stored = collect(gemma, data, VISUAL, tmp_path / "acts", skip_unreadable=True, batch_size=2)
    assert stored.samples["sample"].tolist() == ["a", "a#2"] and len(stored.meta["skipped"]) == 3


def test_finished_samples_are_not_held(gemma, samples, tmp_path, monkeypatch):
    held = []
    advance = CollectingLoop.advance

    def noting(self, passes):
        advance(self, passes)
        held.append(len(self.states["collect"][None]))

    monkeypatch.setattr(CollectingLoop, "advance", noting)
    collect(gemma, samples, STREAM, tmp_path, batch_size=2)
    assert set(held) == {0}


@pytest.mark.parametrize(
    ("sites", "options", "labels", "error", "message"),
    [
        ("blocks.0.attn.hook_pattern", {}, None, SiteError, "attention pattern"),
        (STREAM, {"pool": "max"}, None, InputError, "'mean' or 'grid'"),
        (STREAM, {"pool": "grid", "tokens": "text"}, None, InputError, "visual tokens"),
        (STREAM, {}, {"cat": np.ones((3, 3), bool)}, InputError, "each pixel"),
        (STREAM, {}, np.ones((3, 3), bool), InputError, "a mask for each name"),
    ],
)
def test_what_is_refused_leaves_nothing(sites, options, labels, error, message, gemma, photos, tmp_path):
    with pytest.raises(error, match=message):
        collect(gemma, [vl.Sample(photos[0], labels=labels)], sites, tmp_path / "acts", **options)
    assert not list(tmp_path.iterdir())


def test_any_metadata_is_kept(gemma, photos, tmp_path):
    fields = [
        {"role": "x", "mixed": 1, "deep": {"a": [1]}, "label": 7},
        {"mixed": "caf\udce9", "tags": ["a"]},
    ]
    data = [vl.Sample(photo, metadata=own) for photo, own in zip(photos, fields, strict=False)]
    index = collect(gemma, data, STREAM, tmp_path, tokens="last").index()
    assert index["mixed"].tolist() == ["1", "caf\\udce9"] and index["deep"][0] == '{"a": [1]}'
    assert index["metadata_role"][0] == "x" and index["label"][0] == 7 and "tags" not in index


def test_the_command(gemma, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("vlm_lens.cli.options.load_model", lambda *_, **__: gemma)
    monkeypatch.chdir(tmp_path)
    photos[0].save("a.png")
    with pytest.raises(SystemExit) as ended:
        main(
            ["collect", "tiny", "a.png", "--sites", f"{STREAM},{TOWER}", "--tokens", "image", "--out", "acts"]
        )
    assert ended.value.code == 0 and "Wrote acts" in capsys.readouterr().out
    stored = vl.load_activations("acts")
    assert stored.sites == [TOWER, STREAM] and stored.samples["files"][0].tolist() == ["a.png"]
    with pytest.raises(SiteError, match="wasn't collected"):
        stored[VISUAL]
