"""A full disk or a kill never damages a finished result, and damaged inputs cost no more than themselves."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from faults import (
    assert_trained,
    comparison,
    contents,
    everything,
    fail,
    leftovers,
    page,
    results,
    train,
)
from faults import here as here
from stored import make

import vlm_lens as vl
from vlm_lens.errors import FileFormatError, PhotoError
from vlm_lens.storage import atomic as writing
from vlm_lens.storage import files

pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def largest_file(size):
    """The kernel refuses to write more than this to any file, whichever library asks."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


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


def tables(folder):
    return {name: text for name, text in contents(folder).items() if name.endswith(".csv")}


def test_a_kill_at_any_step_leaves_the_old_results_or_the_new():
    results("cka", "norm").save("old")
    (new := results("norm", "fourier")).save("new")
    found = []
    for step in itertools.count():
        out = shutil.copytree("old", f"out-{step}")
        was_killed = killed(lambda out=out: new.save(out, overwrite=True), nth_change(step))
        before = everything(out)
        found.append("old" if "cka" in vl.load_results(out) else "new")
        assert everything(out) == before  # a reader moves nothing
        vl.load_results(out).save(out)  # and the next writer tidies up
        assert tables(out) == tables(found[-1])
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
    assert study.meta["seed"] == seed
    assert study.transport("ridge").sites == make.SITES
    study.save("study-1")  # which run.json would refuse if it were the other's
    assert json.loads(Path("study-1/run.json").read_text())["seed"] == seed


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
    vl.load_results("results-1").save("results-1")
    assert contents("transport-1") == before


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
