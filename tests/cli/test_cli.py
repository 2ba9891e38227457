"""The `probe` command, and how every command reports what a user can mend."""

import subprocess
import sys

import pytest
import torch
from transformers import GPT2Config

import vlm_lens as vl
from vlm_lens.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory, photos):
    root = tmp_path_factory.mktemp("cli")
    hf_model, processor = vl.testing.tiny("gemma3")
    for name in ("model", "broken"):
        hf_model.save_pretrained(root / name)
        processor.save_pretrained(root / name)
        with torch.no_grad():
            hf_model.model.language_model.layers[1].mlp.up_proj.weight.fill_(torch.nan)
    GPT2Config().save_pretrained(root / "gpt2")
    for i, photo in enumerate(photos):
        (root / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        photo.save(root / "photos" / "ab"[i % 2] / f"{i}.png")
    return root


def test_probe_writes_a_page_tables_and_results(folder, tmp_path, capsys):
    command = ["probe", str(folder / "model"), str(folder / "photos"), "--out", str(tmp_path)]
    command += ["--sites", "vision_projector.hook_out,blocks.[02].hook_visual", "--groupby", "folder"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--max-new-tokens", "3", "--limit", "3", "--batch-size", "2"])
    results = vl.load_results(tmp_path)
    assert list(results) == ["cka_image", "cka_text", "fourier", "pca", "attention_mass"]
    assert results["fourier"].count.values.tolist() == [[2] * 3, [1] * 3]
    assert (tmp_path / "index.html").exists() and (tmp_path / "fourier.csv").exists()
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("gpt2", [], "No adapter for models of type 'gpt2'"),
        ("photos", [], "Can't load the model"),
        ("model", ["--prompt", "<image> or <image>?"], "2 image placeholder(s) but 1 image(s)"),
        ("model", ["--sites", "blocks.1.hook_vizual"], "Did you mean 'blocks.1.hook_visual'"),
        ("model", ["--dtype", "half-ish"], "Unknown dtype"),
        ("model", ["--device", "gpu"], "device"),
        ("broken", [], "NaN or infinity"),
    ],
)
def test_bad_input_is_one_short_message(folder, tmp_path, capsys, model, flags, words):
    with pytest.raises(SystemExit, match="1"):
        main(["probe", str(folder / model), str(folder / "photos"), "--out", str(tmp_path), *flags])
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("Error: ") and words in message and len(message) < 500


def test_look_reads_tiles_when_told_to(tiny, photos, tmp_path, monkeypatch, capsys):
    model = vl.wrap(tiny("idefics3").hf_model, tiny("idefics3").processor, untiled=True)
    shipped = vl.fit_transport(model, photos, "ridge", "blocks.0.hook_visual", progress=False)
    shipped.save(tmp_path / "shipped.safetensors")
    monkeypatch.setattr("vlm_lens.lens.defaults.SHIPPED", tmp_path)
    for part in (model.hf_model, model.processor):
        part.save_pretrained(tmp_path / "model")
    photos[0].save(tmp_path / "photo.png")
    page = tmp_path / "look.html"
    with pytest.raises(SystemExit, match="0"):
        main(["look", str(tmp_path / "model"), str(tmp_path / "photo.png"), "--out", str(page), "--tiled"])
    assert "transferred from" in capsys.readouterr().out
    assert "photo.png, thumbnail" in page.read_text(encoding="utf-8")


def test_help_imports_nothing_heavy():
    code = "import sys, vlm_lens.cli; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_processor_settings_take_effect_and_misspelt_ones_are_refused(folder):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    model = vl.load(folder / "model", processor_kwargs=settings)
    assert len(model.prepare(vl.testing.photo(90, 30)).inputs["pixel_values"]) == 4
    with pytest.raises(vl.VLMLensError, match="Did you mean 'do_pan_and_scan'"):
        vl.load(folder / "model", processor_kwargs={"pan_and_scan": True})
