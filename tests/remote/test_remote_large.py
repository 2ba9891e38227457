"""The client for Gemma 3 27B's architecture. `benchmarks/remote_27b.py` measures its memory."""

import pytest

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.testing.large import write_gemma3_27b


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gemma3_27b(tmp_path_factory.mktemp("large"))


def test_it_builds_without_weights_and_resolves_the_preset(folder):
    preset = vl.preset("gemma3-27b")
    model = vl.load(folder, remote=preset.remote)
    assert all(weight.is_meta for weight in model.hf_model.parameters())
    assert round(sum(weight.numel() for weight in model.hf_model.parameters()) / 1e8) == 274
    sites = {(site.part, site.layer) for site in model.sites.select(preset.options["sites"])}
    named = {("vision", n) for n in (10, 24, 26)} | {("language", n) for n in (4, 12, 16, 49, 53, 57)}
    assert len(sites) == 27 and sites >= {*named, ("projector", None)}
    with pytest.raises(UnsupportedModelError, match="on the server"):
        model.head.rows()


def test_the_presets_dry_run_needs_no_data_and_keeps_to_its_limits(folder, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["dissect", folder, "--preset", "gemma3-27b", "--dry-run", "--out", str(tmp_path / "out")])
    printed = capsys.readouterr().out
    assert "27 sites, 133 concepts, 1,000 fitting and 5,000 held-out" in printed and "is exact" in printed
    assert "more than" not in printed and not (tmp_path / "out").exists()


@pytest.mark.parametrize("remote", ["ndif.us", 3])
def test_a_bad_remote_is_refused(folder, remote):
    with pytest.raises(InputError, match=r"http://|server's address"):
        vl.load(folder, remote=remote)
