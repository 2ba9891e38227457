"""No writer replaces another run's output unasked."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as hf
from faults import (
    assert_trained,
    command,
    comparison,
    contents,
    elsewhere,
    everything,
    page,
    results,
    train,
)
from faults import here as here
from stored import make

import vlm_lens as vl
from vlm_lens.errors import FileFormatError, InputError
from vlm_lens.results.collection import Results

pytestmark = pytest.mark.filterwarnings("ignore")
NO_MODEL = "inputs-1"  # a folder, so that no hub is asked for it


@pytest.mark.parametrize(
    "arguments",
    [
        ["probe", NO_MODEL, "inputs-1/train", "--out", "results-1"],
        ["probe", NO_MODEL, "inputs-1/train", "--out", "study-1"],
        ["fit", NO_MODEL, "inputs-1/train", "--out", "transport-1/full.safetensors"],
        ["look", NO_MODEL, "inputs-1/train/0.png", "--out", "study-1/index.html"],
        ["demo", "--model", NO_MODEL, "--out", "study-1"],
        ["compare", "results-1", "--out", "study-1"],
        ["small-study", "--seeds", "1", "--out", "small_study-1"],
    ],
    ids=lambda arguments: f"{arguments[0]} into {arguments[-1]}",
)
def test_no_command_replaces_another_run_unasked(arguments, capsys):
    Path("study-1/index.html").write_text("the explorer")
    before = contents(".")
    assert command(*arguments) == 1 and "--overwrite" in capsys.readouterr().err
    assert contents(".") == before


@pytest.mark.parametrize(
    "write",
    [
        lambda: Results(summary=results("cka")["cka"]).save("study-1"),
        lambda: results("cka").save("transport-1/full.safetensors"),
        lambda: results("cka").save("inputs-1/train.json/out"),
        lambda: results("cka").write_html("study-1/index.html"),
        lambda: page().save("study-1/index.html"),
        lambda: vl.load_transport("transport-1/full.safetensors").save(f"{make.MODEL}/model.safetensors"),
        lambda: vl.load_transport("transport-1/full.safetensors").save("study-1", overwrite=True),
        lambda: vl.load_study("study-1").save("training-1"),
        lambda: vl.dissect(make.load(), make.labelled(), "training-1", **make.STUDY),
        lambda: vl.paradigms.train(make.recipe("study-1")),
        lambda: vl.paradigms.train(make.recipe("training-1"), ["seed=1"]),
        lambda: vl.paradigms.save_language_model(make.MODEL, "results-1"),
    ],
)
def test_no_call_replaces_another_run_unasked(write):
    Path("study-1/index.html").write_text("the explorer")
    before = contents(".")
    with pytest.raises((InputError, FileFormatError)):
        write()
    assert contents(".") == before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: vl.load_results("study-1"), "holds a concept study"),
        (lambda: vl.load_transport("study-1"), "holds a concept study"),
        (lambda: vl.paradigms.compare(["study-1"]), "holds a concept study.*load_study"),
        (lambda: vl.fit_transport(make.MODEL, make.samples()), r"vl\.load"),
    ],
)
def test_a_path_of_the_wrong_kind_is_named(call, words):
    with pytest.raises(vl.VLMLensError, match=words):
        call()


def test_the_command_tells_its_release(capsys):
    assert command("--version") == 0 and capsys.readouterr().out == f"vlm-lens {vl.__version__}\n"


def test_overwriting_results_leaves_no_table_of_the_old_run_and_every_file_of_the_users():
    Path("results-1/notes.csv").write_text("mine")
    results("cka").save("results-1", overwrite=True)
    assert set(contents("results-1")) == {"results.safetensors", "cka.csv", "notes.csv"}


def test_a_runs_page_is_renewed_only_from_that_run():
    ours, other = results("norm"), results("norm")
    other["norm"].data.values[:] += 1
    for _ in range(2):
        ours.write_html("results-1/index.html")
    page = Path("results-1/index.html").read_text()
    with pytest.raises(InputError, match="holds another run's results"):
        other.write_html("results-1/index.html")
    assert Path("results-1/index.html").read_text() == page
    other.write_html("results-1/index.html", "Another", overwrite=True)
    assert "Another" in Path("results-1/index.html").read_text()


def test_a_page_goes_with_its_run_and_only_then():
    page = Path("results-1/index.html")
    new = results("norm")
    other = results("cka")
    new.write_html(page)
    vl.load_results("results-1").save("results-1")
    assert page.exists()
    other.save("results-1", overwrite=True)
    assert not page.exists()
    new.write_html(page, overwrite=True)  # drawn first, and saved after
    new.save("results-1", overwrite=True)
    assert page.exists()
    page.write_text("my own")
    other.save("results-1", overwrite=True)
    assert page.read_text() == "my own"


def test_a_rerun_may_replace_its_results_from_an_earlier_release():
    again = vl.load_results("results-1")
    for result in again.values():
        result.meta |= {"skipped": {}, "stopped": None}
    again["norm"].data.values[:] *= 1 + 1e-7
    again.save("results-1")
    again["norm"].data.values[:] *= 1.001
    with pytest.raises(InputError, match="another run's results"):
        again.save("results-1")


def test_a_name_like_a_picture_saves_the_figure():
    results("cka")["cka"].save("cat.PNG")
    assert Path("cat.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_transport_is_replaced_unasked_only_by_itself():
    path = "transport-1/full.safetensors"
    small = vl.load_transport("transport-1/small.safetensors")
    before = contents("transport-1")
    with pytest.raises(InputError, match="overwrite"):
        small.save(path)
    assert contents("transport-1") == before
    small.save(path, overwrite=True)
    small.save(path)
    assert everything("transport-1").keys() == before.keys() and contents("transport-1") != before


def test_a_comparison_may_grow_but_not_lose_runs():
    vl.paradigms.compare({"=a": results("fourier", "cka")}).save("out")
    comparison("=a", "b").save("out")
    assert set(contents("out")) == {"comparison.csv", "index.html", "fourier.png"}
    with pytest.raises(InputError, match="holds a comparison"):
        comparison("b").save("out")


def test_the_demo_of_one_model_is_not_replaced_by_anothers(capsys):
    from vlm_lens.cli.demo import TITLE

    results("norm").write_html("out/index.html", TITLE)
    assert (
        command("demo", "--model", NO_MODEL, "--out", "out") == 1 and "--overwrite" in capsys.readouterr().err
    )
    shutil.rmtree(make.MODEL)  # so that the run gets as far as loading it, and no further
    Path(make.MODEL).mkdir()
    assert command("demo", "--model", make.MODEL, "--out", "out") == 1
    assert "Can't load the model" in capsys.readouterr().err


def test_a_second_run_cannot_train_in_a_folder_that_is_in_use():
    class Intruder(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            with pytest.raises(InputError, match="Another run is writing"):
                elsewhere(lambda: vl.paradigms.train(make.recipe("out"), ["seed=1"]))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vl.paradigms.train(make.recipe("out"), callbacks=[Intruder()])
    assert json.loads(Path("out/run.json").read_text())["settings"]["seed"] == 0
    assert vl.paradigms.train(make.recipe("out"), ["seed=1"]).is_dir()  # that one had saved nothing


def test_a_run_from_before_a_setting_existed_resumes():
    run = json.loads(Path("training-1/run.json").read_text())
    del run["settings"]["max_length"], run["settings"]["stages"][0]["warmup"]
    Path("training-1/run.json").write_text(json.dumps(run))
    with pytest.raises(InputError, match="differs in max_length"):
        train("max_length=99")
    assert_trained(train())
