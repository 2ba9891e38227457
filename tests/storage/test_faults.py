"""No memory, no disk, a kill, a folder that is taken, and files that would run code."""

import base64
import errno
import gc
import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
import weakref
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from accelerate.utils.memory import should_reduce_batch_size
from PIL import Image
from safetensors.torch import load_file
from stored import make

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.data.previews import PREFIX, open_preview
from vlm_lens.errors import FileFormatError, InputError, LimitError, OutOfMemoryError, PhotoError, RemoteError
from vlm_lens.model.memory import out_of_memory
from vlm_lens.paradigms.training import progress
from vlm_lens.results.collection import Results
from vlm_lens.storage import atomic as writing
from vlm_lens.storage import files

pytestmark = pytest.mark.filterwarnings("ignore")
NO_MODEL = "inputs-1"  # a folder, so that no hub is asked for it
CUDA = "CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The stored samples serve as earlier results."""
    monkeypatch.chdir(shutil.copytree(make.HERE, tmp_path / "stored"))


def contents(folder):
    """What a user sees: hidden files are unfinished work."""
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(name): Path(folder, name).read_bytes() for name in found if "/." not in f"/{name}"}


def leftovers(folder="."):
    return [*Path(folder).rglob(f"{writing.PARTIAL}*"), *Path(folder).rglob(writing.PENDING)]


def results(*names):
    saved = vl.load_results("results-1")
    return Results({name: saved[name] for name in names})


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


# Memory


def fail(error):
    def call(*args, **kwargs):
        raise error

    return call


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, dtype=np.uint8),
        lambda: bytearray(2**60),
        fail(torch.OutOfMemoryError(CUDA)),
        fail(RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)")),
        fail(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
        fail(OSError(errno.ENOMEM, "Cannot allocate memory")),
    ],
)
def test_every_allocator_gives_one_error_with_the_outermost_advice(allocate):
    with (
        pytest.raises(OutOfMemoryError, match=r"^Out of memory while fitting\. Lower b\.\n\(.+\)$") as caught,
        out_of_memory("fitting", "Lower b."),
        out_of_memory("probing", "Lower a."),
    ):
        allocate()
    assert isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), RemoteError(CUDA), OSError(2, "gone")])
def test_other_errors_pass(error):
    with pytest.raises(type(error)) as caught, out_of_memory("probing", "Lower it."):
        raise error
    assert caught.value is error


def test_code_that_retries_still_can_and_gets_its_memory_back():
    held = []

    @out_of_memory("probing", "Lower it.")
    def work():
        x = torch.ones(1)
        held.append(weakref.ref(x))
        raise torch.OutOfMemoryError(CUDA)

    gc.disable()
    try:
        work()
    except torch.OutOfMemoryError as error:
        assert should_reduce_batch_size(error)
    finally:
        freed = held[0]() is None
        gc.enable()
    assert freed


@pytest.mark.parametrize(
    ("run", "setting"),
    [
        (lambda model: model.probe(make.samples(), vl.probes.CKA()), "batch_size"),
        (lambda model: vl.fit_transport(model, make.samples()), "batch_size.*blend_forward"),
        (lambda model: vl.dissect(model, make.labelled(), "out", **make.STUDY), "batch_size"),
        (lambda model: vl.paradigms.train(make.recipe("out")), "device_batch_size"),
    ],
    ids=["probe", "fit", "dissect", "train"],
)
def test_running_out_of_memory_names_the_setting(run, setting, monkeypatch):
    model = make.load()
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(OutOfMemoryError, match=setting):
        run(model)


def test_a_command_out_of_memory_anywhere_ends_in_a_message(monkeypatch, capsys):
    monkeypatch.setattr("vlm_lens.paradigms.studies.comparison.compare", lambda runs: bytearray(2**60))
    assert command("compare", "results-1") == 1 and "Out of memory" in capsys.readouterr().err


# A full disk and a kill


@contextmanager
def largest_file(size):
    """The kernel refuses to write more than this to any file, whichever library asks."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def comparison(*names):
    return vl.paradigms.compare({name: results("fourier") for name in names})


def page():
    from vlm_lens.viz.look import LookPage

    made = LookPage.__new__(LookPage)
    made.html = "<p>a page</p>" * 99
    return made


def earlier_page():
    Path("page.html").write_text("an earlier page")
    return "page.html"


def other_study():
    study = vl.load_study("study-1")
    study.meta["run"]["seed"] = study.meta["seed"] = 7
    return study


# Each gives the folder that holds an earlier result, and a call that replaces it.
WRITERS = {
    "results": lambda: ("results-1", partial(results("cka", "norm").save, "results-1", True)),
    "result": lambda: (".", partial(results("cka").save, "result-1.safetensors", True)),
    "report": lambda: (".", partial(results("norm").write_html, earlier_page())),
    "look": lambda: (".", partial(page().save, earlier_page())),
    "transport": lambda: (
        "transport-1",
        partial(
            vl.load_transport("transport-1/small.safetensors").save,
            "transport-1/full.safetensors",
            overwrite=True,
        ),
    ),
    "study": lambda: ("study-1", partial(other_study().save, "study-1", True)),
    "comparison": lambda: (comparison("a").save("out") or "out", partial(comparison("a", "b").save, "out")),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_leaves_the_earlier_result(writer, monkeypatch):
    folder, write = WRITERS[writer]()
    before, flush, calls = contents(folder), os.fsync, []
    with pytest.raises(OSError, match=r"Can't write .*too large.*unchanged") as caught, largest_file(100):
        write()
    assert isinstance(caught.value, vl.VLMLensError) and contents(folder) == before and not leftovers()

    # Room for all but the last file, as counted on a copy.
    monkeypatch.setattr(os, "fsync", lambda file: calls.append(flush(file)))
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(shutil.copytree(".", "../copy"))
        write()
        assert contents(folder) != before
    full = fail(OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(os, "fsync", lambda file: calls.pop() if len(calls) > 1 else full())
    with pytest.raises(OSError, match="No space left") as caught:
        write()
    assert caught.value.errno == errno.ENOSPC and contents(folder) == before and not leftovers()


def killed(work, when):
    """Runs `work` in a child that is killed at the first file operation that `when` picks. Whether it was."""
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # the parent's threads aren't in the child
            sys.addaudithook(lambda event, args: when(event, args) and os.kill(os.getpid(), signal.SIGKILL))
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def nth_change(number):
    seen = itertools.count()
    return lambda event, args: event in ("os.rename", "os.remove") and next(seen) == number


def test_a_kill_at_any_step_leaves_the_old_results_or_the_new():
    results("cka", "norm").save("old")
    (new := results("norm", "fourier")).save("new")
    found = []
    for step in itertools.count():
        out = shutil.copytree("old", f"out-{step}")
        was_killed = killed(lambda out=out: new.save(out, overwrite=True), nth_change(step))
        found.append("old" if "cka" in vl.load_results(out) else "new")
        tables = [{k: v for k, v in contents(at).items() if k.endswith(".csv")} for at in (out, found[-1])]
        assert tables[0] == tables[1]
        if not was_killed:
            break
    assert found == sorted(found, reverse=True) and found.count("old") > 3 and found.count("new") > 3


@pytest.mark.parametrize(("moving", "seed"), [(writing.PENDING, 0), ("study.json", 7)])
def test_a_kill_while_a_study_is_replaced_leaves_one_whole(moving, seed):
    new, target = other_study(), Path("study-1", moving).resolve()
    assert killed(
        lambda: new.save("study-1", True), lambda e, args: e == "os.rename" and Path(args[1]) == target
    )
    study = vl.load_study("study-1")
    assert study.meta["seed"] == json.loads(Path("study-1/run.json").read_text())["seed"] == seed
    assert study.transport("ridge").sites == make.SITES


def test_a_study_that_fails_keeps_the_one_that_it_would_replace(monkeypatch):
    before = vl.load_study("study-1").detectors
    with pytest.raises(OSError, match="Can't write"), largest_file(2000):
        vl.dissect(make.load(), make.labelled(), "study-1", **make.STUDY, seed=1, overwrite=True)
    assert vl.load_study("study-1").detectors.equals(before)


def test_a_folder_from_elsewhere_cannot_have_files_moved_out_of_it():
    Path("results-1/out").symlink_to(Path("transport-1").resolve())
    for part in ("new/out/full.safetensors", "stale/out/small.safetensors"):
        files.write_text(Path("results-1", writing.PENDING, part), "")
    before = contents("transport-1")
    vl.load_results("results-1")
    assert contents("transport-1") == before


def assert_trained(model):
    weights = load_file(model / "model.safetensors")
    for key, values in json.loads(Path("training-1.expected.json").read_text())["ended"].items():
        torch.testing.assert_close(weights[key], torch.tensor(values), atol=1e-4, rtol=0)
    assert not leftovers(model.parent) and not list(model.parent.rglob("checkpoint-*"))


def train(*changes, **options):
    return vl.paradigms.train(make.recipe("training-1"), ["trainer.save_total_limit=1", *changes], **options)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="with a GPU, a forked child has no autograd")
@pytest.mark.parametrize("moment", ["checkpoint-4/saved", "model/tokenizer_config.json"])
def test_training_that_is_killed_while_saving_resumes(moment):
    assert killed(
        train, lambda event, args: event == "open" and str(args[0]).endswith(moment) and args[2] & os.O_CREAT
    )
    assert len(list(Path("training-1").glob("tune/*/saved"))) == 1 and not Path("training-1/model").exists()
    assert_trained(train())


@pytest.mark.parametrize("writer", ["weights", "optimiser"])
def test_training_on_a_full_disk_keeps_its_checkpoint(writer, monkeypatch):
    before, save = contents("training-1/tune"), torch.save

    def save_without_room(*args, **kwargs):
        with largest_file(100):
            save(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Can't write training-1"):
        if writer == "optimiser":
            patch.setattr(torch, "save", save_without_room)
        with largest_file(10_000 if writer == "weights" else 10**9):
            train()
    assert contents("training-1/tune") == before
    assert_trained(train())


def test_an_export_on_a_full_disk_can_be_repeated():
    with pytest.raises(OSError, match="Can't write"), largest_file(2000):
        vl.paradigms.save_language_model(make.MODEL, "out")
    vl.paradigms.save_language_model(make.MODEL, "out")
    assert hf.AutoModelForCausalLM.from_pretrained("out").config.hidden_size == 8


@pytest.mark.parametrize("name", ["optimizer.pt", "rng_state.pth"])
def test_a_checkpoint_that_lost_a_file_is_not_resumed_without_it(name):
    Path("training-1/tune/checkpoint-2", name).unlink()
    with pytest.raises(FileFormatError, match=f"lacks {name[:8]}"):
        train()


@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "trainer_state.json"])
def test_a_damaged_checkpoint_is_named(name):
    (path := Path("training-1/tune/checkpoint-2", name)).write_bytes(path.read_bytes()[:500])
    with pytest.raises(FileFormatError, match=r"checkpoint-2 is damaged.*Delete"):
        train()


# Folders that are taken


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
    with pytest.warns(UserWarning, match="holds another run's results"):
        other.write_html("results-1/index.html")
    assert Path("results-1/index.earlier-1.html").read_text() == page
    other.write_html("results-1/index.html", "Another", overwrite=True)
    assert "Another" in Path("results-1/index.html").read_text()


def test_a_rerun_may_replace_its_results_from_an_earlier_release():
    again = vl.load_results("results-1")
    for result in again.values():
        result.meta |= {"skipped": {}, "stopped": None}
    again["norm"].data.values[:] *= 1 + 1e-7
    again.save("results-1")
    again["norm"].data.values[:] *= 1.001
    with pytest.raises(InputError, match="another run's results"):
        again.save("results-1")


def test_a_folder_named_like_a_picture_is_noted():
    with pytest.warns(UserWarning, match="savefig"):
        results("cka").save("cat.PNG")
    assert "cka" in vl.load_results("cat.PNG")


def test_a_transport_that_is_replaced_unasked_is_kept_beside():
    path, small = "transport-1/full.safetensors", vl.load_transport("transport-1/small.safetensors")
    before = Path(path).read_bytes()
    with pytest.warns(UserWarning, match=r"now full\.earlier-1\.safetensors"):
        small.save(path)
    small.save(path)  # the same again
    small.low_rank(1).save(path, overwrite=True)
    kept = contents("transport-1")
    assert kept["full.earlier-1.safetensors"] == before and len(kept) == 3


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
            with pytest.raises(InputError, match="Another run is training"):
                vl.paradigms.train(make.recipe("out"), ["seed=1"])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vl.paradigms.train(make.recipe("out"), callbacks=[Intruder()])
    assert json.loads(Path("out/run.json").read_text())["settings"]["seed"] == 0
    with progress.held(Path("out")):  # and it is free again
        pass


def test_a_run_from_before_a_setting_existed_resumes():
    run = json.loads(Path("training-1/run.json").read_text())
    del run["settings"]["max_length"], run["settings"]["stages"][0]["warmup"]
    Path("training-1/run.json").write_text(json.dumps(run))
    with pytest.raises(InputError, match="differs in max_length"):
        train("max_length=99")
    assert_trained(train())


# Files never run code. Each of these would only make a folder called "ran".


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("lens.pt", lambda: vl.load_jacobian_lens("lens.pt", make.load())),
        ("lens.pt", lambda: vl.load_transport("lens.pt")),
        ("results-1/results.safetensors", lambda: vl.load_results("results-1")),
        ("study-1/transports/ridge.safetensors", lambda: vl.load_study("study-1").transport("ridge")),
        *(
            (f"training-1/tune/checkpoint-2/{name}", train)
            for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth")
        ),
    ],
)
def test_a_pickle_is_refused_and_not_run(path, read, monkeypatch):
    monkeypatch.setenv(
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1"
    )  # which some other packages tell people to set
    torch.save({"J": Code()}, path)
    with pytest.raises(FileFormatError):
        read()
    assert not Path("ran").exists()
    torch.load(io.BytesIO(Path(path).read_bytes()), weights_only=False)  # as a careless reader would
    assert Path("ran").exists()


def test_weights_and_trainer_arguments_as_pickles_are_not_run():
    torch.save(Code(), "training-1/tune/checkpoint-2/training_args.bin")
    assert_trained(train())
    Path(make.MODEL, "model.safetensors").unlink()
    torch.save({"weight": Code()}, Path(make.MODEL, "pytorch_model.bin"))
    with pytest.raises(Exception, match=r"Weights only load failed|Can't load"):
        make.load()
    assert not Path("ran").exists()


def test_a_config_is_not_run():
    Path("config.yaml").write_text("out: !!python/object/apply:os.mkdir [ran]")
    with pytest.raises(InputError, match="YAML"):
        vl.paradigms.train("config.yaml")
    assert not Path("ran").exists()


def test_code_in_a_models_folder_is_neither_run_nor_offered(monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "no")
    Path(make.MODEL, "load_vlm_lens.py").write_text("import os\nos.mkdir('ran')\n")
    make.load()
    vl.paradigms.save_language_model(make.MODEL, "out")
    config = {"model_type": "its_own", "auto_map": {"AutoConfig": "load_vlm_lens.Config"}}
    Path(make.MODEL, "config.json").write_text(json.dumps(config))
    for load in (make.load, lambda: vl.paradigms.build("in-ct", make.MODEL, make.MODEL)):
        with pytest.raises(vl.VLMLensError, match="custom code"):
            load()
    assert not asked and not Path("ran").exists()


def test_a_results_photo_is_read_only_as_a_jpeg():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "EPS")  # which Pillow would hand to Ghostscript
    with pytest.raises(FileFormatError, match="damaged"):
        open_preview({"uri": PREFIX + base64.b64encode(file.getvalue()).decode()})


def test_a_small_lens_file_that_unpacks_to_much_is_refused(monkeypatch):
    model = make.load()
    torch.save({"J": {0: torch.zeros(1).expand(10**6, 10**6)}}, "view.pt")
    torch.save({"J": {0: torch.eye(8)}, "more": torch.zeros(10**5)}, "plain.pt")
    with (
        zipfile.ZipFile("plain.pt") as plain,
        zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    monkeypatch.setattr(vl.limits, "artifact_bytes", 10**5)
    for name in ("view.pt", "packed.pt"):
        with pytest.raises(LimitError, match="artifact_bytes"):
            vl.load_jacobian_lens(name, model)


# Unreadable photos in a fit


def test_a_fit_can_skip_unreadable_photos_and_lists_them():
    model, good = make.load(), [f"inputs-1/train/{i}.png" for i in range(3)]
    Path("cut.png").write_bytes(Path(good[0]).read_bytes()[:400])
    options = {"sites": make.SITES, "prompt": make.PROMPT, "progress": False}
    mixed = ["cut.png", *good[:2], "gone.png", good[2]]
    with pytest.raises(PhotoError, match=r"\.png"):
        vl.fit_transport(model, mixed, **options)
    with pytest.warns(UserWarning, match="Skipped 2 of 5"):
        vl.fit_transport(model, mixed, skip_unreadable=True, **options).save("t.safetensors")
    fitted, clean = vl.load_transport("t.safetensors"), vl.fit_transport(model, good, **options)
    assert list(fitted.meta["skipped"]) == ["cut.png", "gone.png"] and fitted.photos == clean.photos
    for site in make.SITES:
        torch.testing.assert_close(fitted[site].parts, clean[site].parts, atol=0, rtol=0)
    with pytest.raises(PhotoError, match="None of the 2"):
        vl.fit_transport(model, ["cut.png", "gone.png"], skip_unreadable=True, **options)
