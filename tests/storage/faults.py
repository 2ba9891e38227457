"""What the tests of faults share. Each works in a copy of the stored samples."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored import make

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.results.collection import Results
from vlm_lens.storage import atomic as writing


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The stored samples serve as earlier results."""
    monkeypatch.chdir(shutil.copytree(make.HERE, tmp_path / "stored"))


def contents(folder):
    """What a user sees: hidden files are unfinished work."""
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(name): Path(folder, name).read_bytes() for name in found if "/." not in f"/{name}"}


def everything(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def elsewhere(work):
    """In another thread, which like another process shares no claim with this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def leftovers(folder="."):
    return [*Path(folder).rglob(f"{writing.PARTIAL}*"), *Path(folder).rglob(writing.PENDING)]


def results(*names):
    saved = vl.load_results("results-1")
    return Results({name: saved[name] for name in names})


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


def fail(error):
    def call(*args, **kwargs):
        raise error

    return call


def comparison(*names):
    return vl.paradigms.compare({name: results("fourier") for name in names})


def page():
    from vlm_lens.viz.look import LookPage

    made = LookPage.__new__(LookPage)
    made.html = "<p>a page</p>" * 99
    return made


def assert_trained(model):
    weights = load_file(model / "model.safetensors")
    for key, values in json.loads(Path("training-1.expected.json").read_text())["ended"].items():
        torch.testing.assert_close(weights[key], torch.tensor(values), atol=1e-4, rtol=0)
    assert not leftovers(model.parent) and not list(model.parent.rglob("checkpoint-*"))


def train(*changes, **options):
    return vl.paradigms.train(make.recipe("training-1"), ["trainer.save_total_limit=1", *changes], **options)
