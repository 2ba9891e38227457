"""A comparison names whatever else than their models sets its runs apart, wherever it shows their numbers."""

import warnings
from dataclasses import replace

import pandas as pd
import pytest

import vlm_lens as vl
from vlm_lens.paradigms import compare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PHOTOS = [vl.testing.photo(70, 45, seed) for seed in range(2)]


def run(dtype="float32", untiled=True, new_tokens=2, unbiased=False, name="cka", **options):
    hf_model, processor = vl.testing.tiny("idefics3")
    model = vl.wrap(hf_model.bfloat16() if dtype == "bfloat16" else hf_model, processor, untiled=untiled)
    probes = {name: vl.probes.CKA(unbiased=unbiased), "mass": vl.probes.AttentionMass()}
    return model.probe(PHOTOS, probes, generate={"max_new_tokens": new_tokens}, progress=False, **options)


@pytest.fixture(scope="module")
def plain():
    return run()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "bfloat16"}, "dtype (cka, mass). a: float32; b: bfloat16."),
        ({"dtype": "bfloat16", "name": "other"}, "dtype (cka, mass, other). a: float32; b: bfloat16."),
        ({"untiled": False}, "tiling or other processor settings (cka, mass). a: do_image_splitting=false"),
        ({"new_tokens": 3}, "a: max_new_tokens=2; b: max_new_tokens=3."),
        ({"unbiased": True}, "settings (cka). a: unbiased=false; b: unbiased=true."),
        ({"prompt": "Why?"}, "photos, prompts"),
    ],
)
def test_each_difference_is_named_with_its_values(plain, change, words):
    other = run(**change)
    with pytest.warns(UserWarning, match="The runs differ"):
        compared = compare({"a": plain, "b": other})
    assert any(words in note for note in compared.notes) and words in repr(compared)


def test_runs_that_were_measured_alike_pass_in_silence(plain, tmp_path):
    run(batch_size=2).save(tmp_path)
    older = {
        name: replace(
            one, meta={k: v for k, v in one.meta.items() if k not in ("visual_tokens", "batch_size")}
        )
        for name, one in plain.items()
    }
    with warnings.catch_warnings(action="error"):
        assert not compare({"live": plain, "saved": tmp_path, "older": older}).differences


def test_a_difference_travels_with_each_figure_and_table(plain, tmp_path):
    compared = compare({"<a>": plain, "$b$": run(unbiased=True)})
    drawn = compared.figures()
    assert r"<a>: unbiased=false; \$b\$: unbiased=true" in drawn["cka"].get_suptitle().replace("\n", " ")
    assert not drawn["attention_mass"].get_suptitle()
    compared.save(tmp_path)
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert table["differs: settings (cka)"].tolist() == ["unbiased=false", "unbiased=true"]
    for page in ((tmp_path / "index.html").read_text(), compared._repr_html_()):
        assert "&lt;a&gt;: unbiased=false" in page and "<a>" not in page


def test_a_torch_hook_is_a_difference():
    model = vl.wrap(*vl.testing.tiny("idefics3"), untiled=True)
    runs = {"plain": model.probe(PHOTOS, vl.probes.CKA(), progress=False)}
    model.hf_model.model.connector.register_forward_hook(lambda module, inputs, output: output * 2)
    runs["hooked"] = model.probe(PHOTOS, vl.probes.CKA(), progress=False)
    assert "torch hooks" in [difference.what for difference in compare(runs).differences]
