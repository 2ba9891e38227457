"""Results draw themselves, convert to pandas, save and load."""

import warnings

import pandas as pd
import pytest
import torch
import xarray as xr

import vlm_lens as vl
from vlm_lens.errors import FileFormatError, InputError
from vlm_lens.storage import files

AWKWARD = ["<script>alert(1)</script>", "=$1 \\frac{ 🍕\r\x00"]


@pytest.fixture(scope="module", params=[("mean", None), ("none", None), ("mean", "task"), ("none", "task")])
def results(request, tiny, photos):
    reduce, groupby = request.param
    samples = [
        vl.Sample(photos[: i + 1], f"{AWKWARD[0]} {i}", id=f"@{i}", metadata={"task": AWKWARD[i % 2]})
        for i in range(3)
    ]
    two = vl.probe("blocks.*.attn.hook_z", reduce=reduce, dims="head")
    probes = {
        "../cka": vl.probes.CKA(reduce=reduce),
        "fourier": vl.probes.Fourier(reduce=reduce),
        "pca": vl.probes.PCA(),
        "mass": vl.probes.AttentionMass(segments={AWKWARD[1]: "alert"}, reduce=reduce),
        AWKWARD[0]: two(lambda x, ctx: {"heads": x.norm(dim=-1).mean(0), "largest": x.max()}),
    }
    with warnings.catch_warnings(action="ignore"):
        return tiny("gemma3").probe(samples, probes, generate={"max_new_tokens": 3}, groupby=groupby)


def test_results_survive_saving_whole(results, tmp_path):
    results.save(tmp_path / "run")
    loaded = vl.load_results(tmp_path / "run")
    assert list(loaded) == list(results)
    for name, result in results.items():
        xr.testing.assert_equal(loaded[name].dataset, result.dataset)
        pd.testing.assert_frame_equal(loaded[name].to_pandas(), result.to_pandas())
        assert (loaded[name].kind, loaded[name].notes) == (result.kind, result.notes)
        assert loaded[name].meta["model"]["model_type"] == "gemma3" and loaded[name].meta["samples"] == 3
    assert len(list((tmp_path / "run").glob("*.csv"))) == 5 and len(list(tmp_path.iterdir())) == 1
    cells = pd.read_csv(tmp_path / "run" / "mass.csv", engine="python")["segment"]
    assert not cells.str.startswith("=").any() and cells.str.startswith("'=$1").any()


def test_every_result_draws_itself_and_text_stays_text(results, tmp_path):
    with warnings.catch_warnings(action="error"):  # a missing glyph, say
        results.write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/png;base64,iVBOR") >= 5
    assert AWKWARD[0] not in page and "&lt;script&gt;alert(1)" in page


def test_tables_are_tidy(gemma, samples):
    result = gemma.probe(samples, vl.probes.Fourier(), groupby="task")["fourier"]
    table = result.to_pandas()
    assert list(table) == ["task", "site", "score", "score_sem", "score_count", "layer"] and len(table) == 8
    assert table.score[5] == result.data.sel(task=table.task[5], site=table.site[5])
    assert "frequency" in result.to_pandas("curve") and "<img" in result.sel(task="what")._repr_html_()


def test_another_runs_results_are_kept(gemma, samples, tmp_path):
    first, second = (gemma.probe(sample, vl.probes.Fourier())["fourier"] for sample in samples[:2])
    first.save(tmp_path)
    first.save(tmp_path)
    with pytest.raises(InputError, match="overwrite=True"):
        second.save(tmp_path)
    xr.testing.assert_equal(vl.load_results(tmp_path).data, first.data)
    second.save(tmp_path, overwrite=True)
    xr.testing.assert_equal(vl.load_results(tmp_path).data, second.data)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="full"), files.atomic(tmp_path / "a") as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_files_of_the_wrong_kind_are_named(tmp_path):
    files.write_tensors(tmp_path / "new", "results", 99, {"a": torch.ones(9)}, {})
    files.write_tensors(tmp_path / "other", "transport", 1, {}, {})
    (tmp_path / "cut").write_bytes((tmp_path / "new").read_bytes()[:-4])
    for name, words in {
        "new": "Upgrade",
        "other": "holds transport",
        "cut": "damaged",
        "none": "No results",
    }.items():
        with pytest.raises(FileFormatError, match=words):
            vl.load_results(tmp_path / name)
