"""Layers as numbers, and results saved as figures, pages and tables."""

import re

import pandas as pd
import pytest
from PIL import Image

import vlm_lens as vl
from vlm_lens.errors import InputError

TOWER = "vision_encoder.encoder_layers.1.hook_resid_post"


@pytest.fixture(scope="module")
def results(tiny, photos):
    norm = vl.probe([TOWER, "vision_projector.hook_out", "blocks.*.hook_visual"])(lambda x, ctx: x.norm())
    return tiny("gemma3").probe(photos[0], {"norm": norm, "cka": vl.probes.CKA()}, progress=False)


def test_layers_are_numbers(results):
    norm, cka = results.values()
    assert norm.to_pandas()["layer"].tolist() == [1, -1, 0, 1, 2, 3] and norm["layer"].dtype.kind == "i"
    assert norm.sel(layer=2).data.item() == norm.data.sel(site="blocks.2.hook_visual")
    assert norm.sel(layer=slice(2, 3))["layer"].values.tolist() == [2, 3]
    assert cka.sel(layer=[0, 3], other_layer=3).data.values.tolist() == cka.data.values[[0, 3], 3].tolist()
    with pytest.raises(InputError, match="tower and in the language model"):
        norm.sel(layer=1)
    with pytest.raises(InputError, match="no layer 9"):
        norm.sel(layer=9)


def test_a_users_own_layer_is_kept(gemma, photos):
    samples = [vl.Sample(photos[0], metadata={"layer": name}) for name in ("top", "bottom")]
    result = gemma.probe(samples, vl.probes.Fourier(), groupby="layer", progress=False)["fourier"]
    assert result.sel(layer="top").data.dims == ("site",)


def test_the_ending_chooses_what_is_saved(results, tmp_path):
    results["cka"].save(tmp_path / "cka.png", figsize=(4, 3), dpi=50)
    assert Image.open(tmp_path / "cka.png").size == (200, 150)
    results["norm"].save(tmp_path / "norm.csv")
    assert len(pd.read_csv(tmp_path / "norm.csv")) == 6
    for saved, pages in [(results["cka"], 1), (results, 2)]:
        saved.save(tmp_path / "a.PDF")
        assert len(re.findall(rb"/Type /Page\b", (tmp_path / "a.PDF").read_bytes())) == pages
    with pytest.raises(InputError, match="holds one result"):
        results.save(tmp_path / "all.svg")
    with pytest.raises(InputError, match="is for a figure"):
        results.save(tmp_path / "run", title="Mine")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.PDF", "cka.png", "norm.csv"]
