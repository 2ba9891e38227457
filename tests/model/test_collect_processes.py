"""Collecting in processes that are killed, or that share the samples."""

import os
import subprocess
import sys

import numpy as np
import pytest

import vlm_lens as vl

SITE = "blocks.1.hook_resid_post"
# Each child is a fork, so the imports are paid for once. A dot in the log is a sample that entered the model.
SCRIPT = """
import os, signal, sys, torch
from pathlib import Path
import vlm_lens as vl
from vlm_lens.model.local_runner import LocalRunner
from vlm_lens.results.activations import writing

folder = Path(sys.argv[1])
model = vl.wrap(*vl.testing.tiny("llava"))
samples = [vl.Sample(vl.testing.photo(seed=i % 5), "Who?", id="same" if i % 3 == 0 else None) for i in range(7)]
writing.SMALL, writing.MOST_EXTRA = 0, 99

def before(owner, name, act):
    usual = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: (act(), usual(*arguments, **options))[1])

def log(out):
    with (folder / f"{out}.log").open("a") as file:
        file.write(".")

def start(out, prepare=lambda: None):
    if child := os.fork():
        return child
    before(LocalRunner, "_follow_forward", lambda: log(out))
    prepare()
    model.collect(samples, sys.argv[2], folder / out, progress=False)
    os._exit(0)

def killed(owner, name, at):
    calls = iter(range(at - 1, -1, -1))
    return lambda: before(owner, name, lambda: next(calls) or os.kill(os.getpid(), signal.SIGKILL))

def launched(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    # They meet in a file, because a launcher's own meeting place listens on every interface.
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=2, rank=rank)

def wait(*children):
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)

wait(start("whole"))
for moment in (killed(os, "fsync", 3), killed(os, "link", 3), killed(Path, "replace", 4), lambda: None):
    wait(start("killed", moment))
wait(start("shared", killed(os, "fsync", 2)))
wait(start("shared", lambda: launched(0)), start("shared", lambda: launched(1)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback interface")
def test_kills_lose_no_finished_sample_and_processes_share_the_rest(tmp_path):
    """The kills come as a record is written, as records are linked, and as the files are moved into place."""
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "ACCELERATE_USE_CPU": "true",
    }
    command = [sys.executable, "-c", SCRIPT, tmp_path, SITE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.stdout.split("\n")[:-1] == ["0", "-9", "-9", "-9", "0", "-9", "0 0"], done.stderr[-3000:]
    whole = vl.load_activations(tmp_path / "whole")
    for name in ("killed", "shared"):
        stored = vl.load_activations(tmp_path / name)
        np.testing.assert_array_equal(stored[SITE], whole[SITE])
        assert stored.index().drop(columns="box").equals(whole.index().drop(columns="box"))
        assert len((tmp_path / f"{name}.log").read_text()) == 8  # and once the sample that was being written
        assert not list((tmp_path / name).glob(".[ap]*.work")) and not list(
            (tmp_path / name).glob(".partial*")
        )
