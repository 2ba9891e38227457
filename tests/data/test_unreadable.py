"""Faulty photos are named before the model runs, or by choice skipped and listed."""

import json

import datasets
import pytest
import torch

import vlm_lens as vl
from vlm_lens.cli import main, options
from vlm_lens.data.preflight import checked_samples, readable_samples
from vlm_lens.errors import InputError, PhotoError

SITE = "blocks.1.hook_visual"
BAD = ["cut.jpg", "empty.png", "gone.png"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@vl.probe(SITE)
def norm(x, ctx):
    return x.norm()


@vl.probe(SITE)
def never(x, ctx):
    pytest.fail("The model ran.")


@pytest.fixture
def folder(tmp_path, photos):
    (folder := tmp_path / "photos").mkdir()
    photos[0].save(folder / "a.png"), photos[1].save(folder / "d.png"), photos[2].save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:-99])
    (folder / "empty.png").touch()
    (folder / "gone.png").symlink_to("nowhere.png")
    return folder


def forms(folder):
    paths = sorted(map(str, folder.iterdir()))
    turns = [
        [{"role": "user", "content": [{"type": "image", "path": p}, "Describe the image."]}] for p in paths
    ]
    (file := folder.parent / "prompts.jsonl").write_text("\n".join(json.dumps({"image": p}) for p in paths))
    return [folder, paths, file, [{"messages": turn} for turn in turns]]


def test_all_faults_are_named_before_the_model_runs(gemma, folder):
    for data in forms(folder):
        with pytest.raises(PhotoError, match=rf"(?s)3 of 5 .*{'.*'.join(BAD)}.*skip_unreadable"):
            gemma.probe(data, never)
    with pytest.raises(PhotoError, match="3 of 5"):
        vl.fit_transport(gemma, folder, "ridge", SITE)
    assert gemma.probe(folder, norm, limit=1)["norm"].meta["samples"] == 1


def test_a_dry_run_plans_for_the_readable_photos(folder):
    assert [sample.id for sample in readable_samples(folder)] == ["a.png", "d.png"]


def test_videos_are_checked_too(folder):
    (folder / "b.mp4").write_text("junk")
    data = [folder / "b.mp4", folder / "c.mp4", vl.Video([folder / "a.png", folder / "cut.jpg"])]
    with pytest.raises(PhotoError, match=r"(?s)3 of 3 .*b\.mp4.*No such video.*cut\.jpg"):
        checked_samples(data)


def test_a_faulty_prompt_is_named_first_and_never_skipped(gemma, photos):
    data = [photos[0], vl.Sample(photos[1], "<image> or <image>?", id="last")]
    with pytest.raises(InputError, match="last: The prompt has 2 image"):
        gemma.probe(data, never, skip_unreadable=True)


def test_skipping_gives_the_result_of_the_others(gemma, folder, tmp_path):
    expected = gemma.probe([folder / "a.png", folder / "d.png"], norm)["norm"]
    paths = sorted(map(str, folder.iterdir()))
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    for data in (*forms(folder), iter(paths), table):
        with pytest.warns(UserWarning, match="3 "):
            results = gemma.probe(data, norm, skip_unreadable=True, batch_size=2)
        result = results["norm"]
        assert result.data.item() == pytest.approx(expected.data.item()) and result.meta["samples"] == 2
        assert all(name in reason for name, reason in zip(BAD, result.meta["skipped"].values(), strict=True))
    results.save(tmp_path / "run")
    assert vl.load_results(tmp_path / "run")["norm"].meta["skipped"] == result.meta["skipped"]
    with pytest.raises(InputError):
        gemma.probe([folder / name for name in BAD], norm, skip_unreadable=True)


def test_a_wrong_group_or_a_folder_to_look_at_is_named_before_loading(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(options, "load_model", lambda *_, **__: pytest.fail("The model was loaded."))
    cases = {"no 'task' to group by": ["probe", "--groupby", "task", "--limit", "1"], "is a folder": ["look"]}
    for words, (name, *extra) in cases.items():
        with pytest.raises(SystemExit):
            main([name, "MODEL", str(folder), "--out", str(tmp_path / "a.html"), *extra])
        assert words in capsys.readouterr().err


def test_the_commands(gemma, folder, tmp_path, monkeypatch, capsys):
    commands = {"probe": ["--max-new-tokens", "2"], "fit": ["--method", "ridge"]}
    for name, extra in commands.items():
        arguments = [name, "MODEL", str(folder), "--out", str(tmp_path / name), "--sites", SITE, *extra]
        monkeypatch.setattr(options, "load_model", lambda *_, **__: pytest.fail("The model was loaded."))
        with pytest.raises(SystemExit):
            main(arguments)
        assert "--skip-unreadable" in capsys.readouterr().err
        monkeypatch.setattr(options, "load_model", lambda *_, **__: gemma)
        with pytest.raises(SystemExit) as stop:
            main([*arguments, "--skip-unreadable"])
        assert not stop.value.code and "Skipped 3 sample(s)" in capsys.readouterr().out
    assert list(vl.load_results(tmp_path / "probe")["cka_image"].meta["skipped"]) == BAD
    assert "cut.jpg" in (tmp_path / "probe/index.html").read_text()
    fitted = vl.load_transport(tmp_path / "fit")
    clean = vl.fit_transport(gemma, [folder / "a.png", folder / "d.png"], "ridge", SITE)
    assert list(fitted.meta["skipped"]) == BAD
    x = torch.randn(3, gemma.adapter.d_model)
    torch.testing.assert_close(fitted[SITE](x), clean[SITE](x), atol=1e-3, rtol=1e-3)
