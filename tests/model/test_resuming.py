"""A run with `out=` loses no work, never takes another run's for its own, and can be shared between processes."""

import os
import signal
import socket
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import resumed_runs as runs
import torch
import xarray as xr

import vlm_lens as vl
from vlm_lens.errors import InputError, PhotoError
from vlm_lens.storage.fingerprints import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = {"probe": runs.probe, "sweep": runs.sweep}


@pytest.fixture
def model(tiny):
    return tiny("llava")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """How often the probe or edit has been called since this was last asked."""
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setenv("CALLS_LOG", str(log))

    def since():
        monkeypatch.delenv("STOP_AT", raising=False)
        count = log.stat().st_size
        log.write_text("")
        return count

    return since


def assert_same(found, expected):
    pairs = (
        [(found, expected)]
        if isinstance(found, vl.Result)
        else zip(found.values(), expected.values(), strict=True)
    )
    for ours, theirs in pairs:
        xr.testing.assert_allclose(ours.dataset, theirs.dataset, rtol=1e-5, atol=1e-6)
        for name in ("samples", "data_fingerprint", "prompt", "first_sample", "skipped", "dtype"):
            assert ours.meta[name] == theirs.meta[name]


def stop(monkeypatch, at, run, *arguments, **options):
    monkeypatch.setenv("STOP_AT", str(at))
    with pytest.raises(KeyboardInterrupt):
        run(*arguments, **options)


@pytest.mark.parametrize("as_data", [list, iter])
@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_run_goes_on_and_a_finished_one_is_read(
    model, tmp_path, calls, monkeypatch, kind, as_data
):
    run, out = KINDS[kind], tmp_path / "out"
    plain = run(model)
    calls()
    stop(monkeypatch, 9, run, model, as_data(runs.SAMPLES), out=out)
    calls()
    assert_same(run(model, as_data(runs.SAMPLES), out=out, batch_size=2), plain)
    assert calls() == 2
    assert_same(run(model, as_data(runs.SAMPLES), out=out), plain)
    assert_same(vl.load_results(out), plain)
    assert calls() == 0


def test_a_sweep_goes_on_within_a_photo(model, tmp_path, calls, monkeypatch):
    options = {"data": runs.SAMPLES[:1], "by": "patch", "answer": ["Yes", "No"]}
    plain = runs.sweep(model, **options)
    whole = calls()
    stop(monkeypatch, int(0.8 * whole), runs.sweep, model, out=tmp_path / "out", **options)
    calls()
    assert_same(runs.sweep(model, out=tmp_path / "out", **options), plain)
    assert calls() < 0.25 * whole


@pytest.mark.parametrize("way_out", ["mend", "skip"])
def test_a_damaged_last_photo_costs_only_itself(model, tmp_path, calls, way_out):
    paths = [tmp_path / f"{i}.png" for i in range(5)]
    for seed, path in enumerate(paths):
        vl.testing.photo(seed=seed).save(path)
    sound = paths[-1].read_bytes()
    paths[-1].write_bytes(sound[:100] + bytes(200) + sound[300:])
    with pytest.raises(PhotoError):
        runs.probe(model, iter(paths), out=tmp_path / "out")
    assert calls() == 4
    if way_out == "mend":
        paths[-1].write_bytes(sound)
    options = {"skip_unreadable": way_out == "skip"}
    resumed = runs.probe(model, iter(paths), out=tmp_path / "out", **options)
    assert calls() == (way_out == "mend")
    assert_same(resumed, runs.probe(model, paths, **options))


OTHERS = {
    "photo": lambda model: {
        "data": [vl.Sample(vl.testing.photo(seed=50), "Who?", id="same"), *runs.SAMPLES[1:]]
    },
    "order": lambda model: {"data": runs.SAMPLES[::-1]},
    "fewer": lambda model: {"limit": 3},
    "edit": lambda model: {"edits": [vl.edit(runs.SITE)(lambda x, ctx: -x)]},
    "hook": lambda model: {"fwd_hooks": [("blocks.0.hook_visual", lambda x, hook: -x)]},
    "weights": lambda model: {"model": vl.wrap(*vl.testing.tiny("llava", seed=1))},
}


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", OTHERS)
def test_another_run_is_refused_and_with_overwrite_starts_afresh(
    model, tmp_path, calls, monkeypatch, change, finished
):
    out, other = tmp_path / "out", {"model": model, **OTHERS[change](model)}
    if finished:
        runs.probe(model, out=out)
    else:
        stop(monkeypatch, 6, runs.probe, model, out=out)
    calls()
    with pytest.raises(InputError, match="overwrite"):
        runs.probe(**other, out=out)
    assert calls() == 0
    assert_same(runs.probe(**other, out=out, overwrite=True), runs.probe(**other))


def test_a_probe_that_counts_its_calls_in_numpy_still_resumes(model, tmp_path):
    class Total:
        sites, calls = runs.SITE, 0

        def read(self, x, ctx):
            self.calls += 1
            if self.calls == 4:
                raise KeyboardInterrupt
            return x.numpy().sum(0)

        def update(self, state, readings, ctx):
            return readings[runs.SITE] + (0 if state is None else state)

        def merge(self, a, b):
            return a + b

    total = Total()
    with pytest.raises(KeyboardInterrupt):
        model.probe(runs.SAMPLES, total, out=tmp_path / "out")
    resumed = model.probe(runs.SAMPLES, total, out=tmp_path / "out")["total"].data
    assert total.calls == 11
    np.testing.assert_allclose(resumed, model.probe(runs.SAMPLES, total)["total"].data, rtol=1e-4, atol=1e-4)


def test_a_fingerprint_sees_all_that_a_function_names():
    def made(source, **names):
        exec(f"def helper(x): return x * scale\ndef probe(x): return {source}", names)
        return fingerprint(names["probe"])

    variants = [
        made("helper(x)", scale=2),
        made("helper(x)", scale=3),
        made("helper(x) + 1", scale=2),
        made("helper(x)", scale=[2]),
        made("helper(x)", scale=torch.ones(2)),
        made("helper(x)", scale=torch.tensor([1.0, 2.0])),
        made("helper(x)", scale=torch.nn.Linear(1, 1)),
        made("helper(x)", scale=torch.nn.Linear(1, 1)),
    ]
    assert len(set(variants)) == len(variants)
    assert made("helper(x)", scale=2, unused=5) == variants[0]
    assert made("x.mean()", mean=1) == made("x.mean()", mean=2)
    assert made("cached(x)", cached=cache(lambda x: x)) != made("cached(x)", cached=cache(lambda x: -x))


def test_a_fingerprint_follows_the_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "inner_helpers.py").write_text("SCALE = 1")
    (tmp_path / "outer_helpers.py").write_text("import inner_helpers")
    monkeypatch.syspath_prepend(tmp_path)

    def probe(x):
        import outer_helpers

        return x * outer_helpers.inner_helpers.SCALE

    before = fingerprint(probe)
    assert probe(1) == 1 and fingerprint(probe) == before
    sys.modules["inner_helpers"].SCALE = 2
    assert fingerprint(probe) != before


def test_overwrite_resumes_an_unfinished_run_and_repeats_a_finished_one(model, tmp_path, calls, monkeypatch):
    options = {"out": tmp_path / "out", "overwrite": True}
    stop(monkeypatch, 9, runs.probe, model, iter(runs.SAMPLES), **options)
    calls()
    for expected in 2, 10:
        runs.probe(model, iter(runs.SAMPLES), **options)
        assert calls() == expected


def test_more_questions_about_finished_photos_make_another_run(model, tmp_path, calls, monkeypatch):
    stop(monkeypatch, 6, runs.probe, model, out=tmp_path / "out", limit=7)
    with pytest.raises(InputError, match="another number of samples"):
        runs.probe(model, out=tmp_path / "out")


def test_a_mended_presentation_keeps_the_work(model, tmp_path, calls):
    class Norms(vl.Probe):
        def reducer(self, model):
            return vl.probe(runs.SITE)(runs.norm).reducer(model)

        def present(self, state, run):
            return state["mistyped"]

    with pytest.raises(KeyError):
        model.probe(runs.SAMPLES, Norms(), out=tmp_path / "out")
    Norms.present = lambda self, state, run: state["value"]
    model.probe(runs.SAMPLES, Norms(), out=tmp_path / "out")
    assert calls() == len(runs.SAMPLES)


def launch(folder, *kinds, **environment):
    command = [sys.executable, runs.__file__, str(folder), *kinds]
    return subprocess.Popen(command, env={**os.environ, **environment}, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_killed_run_resumes_in_another_process(model, tmp_path, calls, kind):
    killed = launch(tmp_path, kind, KILL_AT="9")
    errors = killed.communicate()[1]
    assert killed.returncode == -signal.SIGKILL, errors
    calls()
    resumed = KINDS[kind](model, out=tmp_path / kind)
    assert 2 <= calls() < 10
    assert_same(resumed, KINDS[kind](model))


@pytest.mark.slow
def test_two_processes_share_a_run(model, tmp_path, calls):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [launch(tmp_path, *KINDS, RANK=rank, LOCAL_RANK=rank, **group) for rank in "01"]
    for process in processes:
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
    assert calls() == 2 * len(runs.SAMPLES)
    for kind, run in KINDS.items():
        assert_same(vl.load_results(tmp_path / kind), run(model))
