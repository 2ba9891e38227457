"""Results that keep each sample are held and saved at about their own size."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import vlm_lens as vl
from vlm_lens.results import ragged, tables

TOWER = "vision_encoder.encoder_layers.1.hook_resid_post"
VISUAL = "blocks.1.hook_visual"


def keep(model, samples, sites, **options):
    probe = vl.probe(sites, "image", reduce="none", dims=("token", "d"))(lambda x, ctx: x)
    return model.probe(samples, {"x": probe}, progress=False, **options)["x"]


@pytest.fixture(scope="module")
def kept(tiny, samples):
    """Both sites together, and each alone. One sample has twice the tokens of the others."""
    return [keep(tiny("gemma3"), samples, sites) for sites in ([TOWER, VISUAL], TOWER, VISUAL)]


def test_each_site_has_its_own_shape_also_after_a_save(kept, tmp_path):
    both, *alone = kept
    both.save(tmp_path / "both.safetensors")
    for result in (both, vl.load_results(tmp_path / "both.safetensors")):
        assert result.data.dtype == np.float32
        for site, one in zip((TOWER, VISUAL), alone, strict=True):
            xr.testing.assert_equal(result.sel(site=site).data, one.sel(site=site).data)
            xr.testing.assert_equal(result.sel(site=[site]).data, one.data)
        xr.testing.assert_equal(result.data, xr.concat([one.data for one in alone], "site", join="outer"))
        assert len(result.to_pandas()) == sum(int(one.data.count()) for one in alone)
    for number, one in enumerate(alone):
        one.save(tmp_path / f"{number}.safetensors")
    sizes = [(tmp_path / f"{name}.safetensors").stat().st_size for name in ("both", 0, 1)]
    assert sizes[0] < sizes[1] + sizes[2] and both.plot().axes


def test_groups_and_checkpoints_keep_the_values(kept, gemma, samples, tmp_path):
    def stopping():
        yield from samples[:2]
        raise KeyboardInterrupt

    options = {"groupby": "task", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        keep(gemma, stopping(), [TOWER, VISUAL], **options)
    keep(gemma, samples, [TOWER, VISUAL], **options)
    found = vl.load_results(tmp_path)["x"].sel(site=VISUAL).data.sortby("sample")
    np.testing.assert_array_equal(found, kept[2].data[:, 0])


def test_padding_takes_no_memory_and_any_part_reads_right():
    blocks = [np.ones((10, 1000, 20), np.float32), *(np.full((10, 3, 5), n, np.float32) for n in range(40))]
    tracemalloc.start()
    array = xr.DataArray(ragged.from_blocks(blocks), dims=("sample", "site", "token", "d"))
    assert [block.shape for block in ragged.to_blocks(array)] == [block.shape for block in blocks]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * blocks[0].nbytes  # and padded, 41 times
    padded = np.full(array.shape, np.nan, np.float32)
    for site, block in enumerate(blocks):
        padded[:, site, : block.shape[1], : block.shape[2]] = block
    for key in [(0, 3), (-1, -1, 2, 4), (slice(None, None, -3), [5, 0]), (slice(0), 2), (2, slice(1, 4), 1)]:
        np.testing.assert_array_equal(array[key], padded[key], strict=True)


def test_a_long_table_is_parquet_with_the_same_rows(kept, gemma, samples, tmp_path, monkeypatch):
    with pytest.warns(UserWarning):
        others = {"lens": vl.probes.Lens(sites=[VISUAL]), "cka": vl.probes.CKA()}
        results = gemma.probe(samples, others, progress=False)
    results["x"] = kept[0]
    results["one site"] = kept[0].sel(site=VISUAL)
    monkeypatch.setattr(tables, "MOST_CSV_ROWS", 10**9)
    results.save(tmp_path)
    (tmp_path / "mine.parquet").write_text("kept")
    monkeypatch.setattr(tables, "MOST_CSV_ROWS", 0)
    monkeypatch.setattr(tables, "GROUP_ROWS", 100)
    results.save(tmp_path)
    assert not list(tmp_path.glob("*.csv"))
    for name, result in results.items():
        table = pd.read_parquet(tmp_path / f"{name.replace(' ', '_')}.parquet")
        pd.testing.assert_frame_equal(table.astype(object), result.to_pandas().astype(object))
    results["cka"].save(tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.glob("*.parquet")} == {"cka.parquet", "mine.parquet"}


@pytest.mark.parametrize("texts", [["ab", "ab\0", None, "", "ab"], ["ab", "\ud800", "ab"], ["1", 1], []])
def test_equal_texts_get_one_number_and_no_others_do(texts):
    values = np.array([texts, texts[::-1]], dtype=object).T
    numbers, distinct = tables.number_texts(values)
    assert distinct == list(dict.fromkeys(values.ravel()))
    np.testing.assert_array_equal(np.array(distinct, dtype=object)[numbers], values, strict=True)


def test_a_folder_takes_about_twice_the_numbers(tmp_path):
    values = np.random.default_rng(0).normal(size=(10, 2, 64, 200)).astype(np.float32)
    names = {"sample": [f"photos/{n}.jpg" for n in range(10)], "site": [TOWER, VISUAL]}
    data = xr.Dataset({"value": (("sample", "site", "token", "d"), values)}, names)
    vl.Result("values", data, "value").save(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2 * values.nbytes
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "values.parquet")["value"], values.ravel())
