"""Jobs, retries and checkpoints, against a stand-in server on loopback."""

import errno
import shutil
import socket
import threading
from collections import Counter, defaultdict
from functools import partial
from itertools import count
from types import SimpleNamespace

import nnsight
import pytest
import torch
from remote_cases import assert_same, saved_tiny, summary
from remote_mock import Mock

import vlm_lens as vl
from vlm_lens.cli import main
from vlm_lens.engine.plain import flatten, size_of, unflatten, unpack
from vlm_lens.errors import InputError, RemoteError
from vlm_lens.model.run_loop import RunLoop
from vlm_lens.remote.shipping import pack

KEY = "11111111-2222-3333-4444-555555555555"
PROBE = vl.probe("blocks.0.hook_visual", reduce="none")(summary)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return saved_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def running(name):
    with Mock(name) as mock:
        yield mock
        mock.shutdown()


@pytest.fixture
def mock(running, name, tmp_path, monkeypatch):
    running.reset()
    running.pauses = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(nnsight.CONFIG.API, "HOST", running.host)
    monkeypatch.setattr(nnsight.CONFIG.API, "APIKEY", KEY)
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=running.pauses.append))
    return running


@pytest.fixture
def run(name, photos):
    def run(data=photos[:3], probe=PROBE, **settings):
        return vl.load(name, remote=vl.Remote(**settings)).probe(data, probe, progress=False)

    return run


@pytest.fixture
def expected(gemma, photos):
    return gemma.probe(photos[:3], PROBE, progress=False)


def kept(folder):
    return list(folder.rglob("*.safetensors"))


def test_passing_faults_are_retried_with_back_off_and_large_jobs_halved(mock, run, expected, tmp_path):
    mock.script = [503, 429, "Replica was evicted. Please try again later.", "cut", "CUDA out of memory"]
    assert_same(expected, run())
    assert mock.pauses == [1, 2, 4] and mock.requests == 5 + 3  # a photo each
    assert not kept(tmp_path)


def test_an_interrupted_run_resumes_and_counts_no_photo_twice(mock, run, expected, tmp_path):
    mock.script = ["ok", "ok", 503]
    with pytest.raises(RemoteError, match="run again"):
        run(job_seconds=0, retry_seconds=0)
    assert kept(tmp_path) and not any(KEY.encode() in path.read_bytes() for path in kept(tmp_path))
    assert_same(expected, run())
    assert mock.requests == 3 + 1


@pytest.mark.parametrize("saved", [False, True], ids=["cache", "out"])
def test_a_job_is_on_disk_while_the_next_runs(mock, name, photos, expected, tmp_path, monkeypatch, saved):
    """A kill saves nothing, so it leaves what this copies."""
    work, advance, jobs, finished = mock.work, RunLoop.advance, count(1), threading.Semaphore(0)

    def copy_and_work(outcome, blob):
        if next(jobs) == 3 and finished.acquire(timeout=60) and finished.acquire(timeout=60):
            shutil.copytree(tmp_path / "live", tmp_path / "killed")
        return work(outcome, blob)

    monkeypatch.setattr(mock, "work", copy_and_work)
    monkeypatch.setattr(RunLoop, "advance", lambda *given: (advance(*given), finished.release()))
    monkeypatch.setattr("vlm_lens.storage.checkpoints.monotonic", partial(next, count()))  # a slow disk
    for folder in (tmp_path / "live", tmp_path / "killed"):
        model = vl.load(name, remote=vl.Remote(job_seconds=0, checkpoints=folder))
        out = folder / "out" if saved else None
        assert_same(expected, model.probe(photos[:3], PROBE, out=out, progress=False))
    assert mock.requests == 3 + 1


@pytest.mark.parametrize("other", ["nothing", "value", "code", "photos", "server", "damage"])
def test_a_checkpoint_serves_only_the_same_run(mock, run, gemma, photos, tmp_path, other):
    def scaled(factor):
        return vl.probe("blocks.0.hook_visual", reduce="none")(lambda x, ctx: factor * x.sum())

    def shifted(factor):
        return vl.probe("blocks.0.hook_visual", reduce="none")(lambda x, ctx: factor + x.sum())

    mock.script = ["ok", 503]
    with pytest.raises(RemoteError):
        run(photos[:2], scaled(torch.ones(1)), job_seconds=0, retry_seconds=0)
    (path,) = kept(tmp_path)
    if other == "damage":
        path.write_bytes(path.read_bytes()[:-5])
    data = photos[2:0:-1] if other == "photos" else photos[:2]
    probe = (shifted if other == "code" else scaled)(torch.ones(1) * (-1 if other == "value" else 1))
    if other == "server":
        nnsight.CONFIG.API.HOST = mock.host.replace("127.0.0.1", "localhost")  # as NDIF_HOST sets it
    assert_same(gemma.probe(data, probe, progress=False), run(data, probe, job_seconds=0))
    assert mock.requests == 2 + (1 if other == "nothing" else 2)


@pytest.mark.parametrize("kind", [list, iter])
def test_the_same_probe_on_other_data_leaves_an_unfinished_run_alone(mock, run, photos, expected, kind):
    mock.script = ["ok", "ok", 503]
    with pytest.raises(RemoteError):
        run(kind(photos[:3]), job_seconds=0, retry_seconds=0)
    run(kind([vl.Sample(photos[0], "Another question?")]))
    assert_same(expected, run(kind(photos[:3]), job_seconds=0))
    assert mock.requests == 3 + 1 + 1


def test_a_folder_that_cannot_hold_checkpoints_loses_no_result(mock, run, expected, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="won't resume"):
        assert_same(expected, run(checkpoints=tmp_path / "file"))


def test_a_disk_that_fills_up_loses_no_result(mock, run, expected, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.warns(UserWarning, match="won't resume"):
        assert_same(expected, run(job_seconds=0))
    assert not kept(tmp_path)


def test_jobs_of_another_dtype_are_never_merged(mock, run, name, expected, tmp_path, monkeypatch):
    mock.script = ["ok", 503]
    with monkeypatch.context() as earlier, pytest.raises(RemoteError, match="still fails"):
        earlier.setattr(mock, "traced", vl.load(name, dtype="bfloat16", remote="local").runner.client.traced)
        run(job_seconds=0, retry_seconds=0)
    with pytest.raises(RemoteError, match="earlier jobs"):
        run()
    assert not kept(tmp_path)
    assert_same(expected, run())


def test_a_model_that_took_on_the_servers_dtype_still_resumes(mock, name, photos, monkeypatch):
    monkeypatch.setattr(mock, "traced", vl.load(name, dtype="bfloat16", remote="local").runner.client.traced)
    model = vl.load(name, remote=vl.Remote(job_seconds=0, retry_seconds=0))
    mock.script = ["ok", 503]
    with pytest.raises(RemoteError):
        model.probe(photos[:2], PROBE, progress=False)
    model.probe(photos[:2], PROBE, progress=False)
    assert mock.requests == 2 + 1


def test_a_result_names_the_servers_dtype_though_no_job_was_left(mock, name, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(mock, "traced", vl.load(name, dtype="bfloat16", remote="local").runner.client.traced)
    for _ in range(2):
        results = vl.load(name, remote=True).probe(photos[0], PROBE, out=tmp_path / "out", progress=False)
        assert results["summary"].meta["dtype"] == "bfloat16"
    assert mock.requests == 1


def test_settings_are_checked_and_read_from_text(tmp_path, monkeypatch):
    changed = vl.Remote("local").changed(["job_bytes=4e8", "sandbox=true", "deadline=1.5", "checkpoints=a=b"])
    assert changed == vl.Remote("local", True, job_bytes=4e8, deadline=1.5, checkpoints="a=b")
    assert type(changed.job_bytes) is int and changed.sandbox is True
    for bad in ("job_bytes=inf", "job_bytes=-1", "deadline=nan", "deadline", "sandbox=maybe", "size=1"):
        with pytest.raises(InputError, match=f"Can't set {bad.partition('=')[0]} to"):
            vl.Remote().changed([bad])
    with pytest.raises(InputError, match="job_bytes to None"):
        vl.Remote(job_bytes=None)
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert vl.Remote().folder == tmp_path / ".cache/vlm_lens/jobs"
    assert vl.Remote(checkpoints=tmp_path).folder == tmp_path


def test_an_interrupted_study_repeats_no_job(mock, name, tmp_path):
    data = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path / "coco", fit=2, heldout=1))
    options = {"sites": "blocks.1.hook_visual", "transports": "ridge", "controls": "none", "min_photos": 1}
    mock.script = ["ok", "ok", 403]  # the greeting, the fit with its search, and then the counts
    with pytest.raises(RemoteError):
        vl.dissect(vl.load(name, remote=True), data, tmp_path / "out", draws=20, **options)
    study = vl.dissect(vl.load(name, remote=True), data, tmp_path / "out", draws=20, **options)
    assert mock.requests == 3 + 2 and study.detectors["fit_iou"].notna().any()


def test_a_state_keeps_its_types_or_is_refused():
    state = {"seen": Counter(a=2), (1, "b"): [{3}, None]}
    back = unflatten(flatten(state, []), [])
    assert back == state and type(back["seen"]) is Counter
    with pytest.raises(InputError, match="defaultdict"):
        flatten(defaultdict(int), [])


def test_jobs_are_cut_by_bytes(mock, run, expected):
    with pytest.warns(UserWarning, match="larger than job_bytes"):
        assert_same(expected, run(job_bytes=1000))
    assert mock.requests == 3


@pytest.mark.parametrize(
    ("outcome", "message"),
    [(403, "NDIF_API_KEY"), ("stuck", "still queued"), ("ValueError: the model broke", "the model broke")],
)
def test_what_cannot_pass_ends_at_once_without_the_key(mock, run, outcome, message):
    mock.script = [outcome]
    with pytest.raises(RemoteError, match=message) as caught:
        run(deadline=1 if outcome == "stuck" else 60)
    assert mock.requests == 1 and KEY not in str(caught.value) and caught.value.__cause__ is None


def test_an_error_in_the_users_code_is_not_retried(mock, run):
    with pytest.raises(RemoteError, match=r"(?s)1 // 0.*ZeroDivisionError"):
        run(probe=vl.probe("blocks.0.hook_visual")(lambda x, ctx: 1 // 0))
    assert mock.requests == 1


def test_an_unreachable_host_is_given_up(mock, run):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))  # and never listening
        with pytest.raises(RemoteError, match=r"still fails after .* NDIF_HOST"):
            run(host=f"http://127.0.0.1:{taken.getsockname()[1]}")
    assert 60 < sum(mock.pauses) <= vl.Remote().retry_seconds


def test_a_model_that_the_server_lacks_is_named_with_those_it_has(mock, run):
    mock.listed, mock.script = ["some/other"], ["Could not deploy this model. It isn't pinned."]
    with (
        pytest.warns(UserWarning, match="running some/other"),
        pytest.raises(RemoteError, match="host it yourself"),
    ):
        run()


def test_commands_run_remotely_and_a_dry_run_sends_nothing(mock, name, photos, tmp_path, capsys):
    photos[0].save(photo := tmp_path / "photo.png")
    probe = ["probe", name, str(photo), "--out", str(tmp_path / "out"), "--max-new-tokens", "2"]
    fit = ["fit", name, str(photo), "--out", str(tmp_path / "t.safetensors"), "--method", "ridge"]
    for command in (
        [*probe, "--dry-run"],
        [*fit, "--dry-run"],
        [*fit, "--remote", "--remote-set", "deadline=99"],
    ):
        assert not mock.requests
        with pytest.raises(SystemExit, match="0"):
            main(command)
    assert capsys.readouterr().out.count("server memory") == 2 and not (tmp_path / "out").exists()
    assert mock.requests == 1 and vl.load_transport(tmp_path / "t.safetensors").method == "ridge"


def test_pixels_travel_as_bytes_and_arrive_to_the_bit():
    pixels = torch.randint(256, (2, 3, 64, 64), generator=torch.Generator().manual_seed(0))
    normalised = (pixels / 255 - torch.tensor([0.48, 0.45, 0.40])[:, None, None]) / 0.27
    for x in (
        normalised,
        normalised.flatten(1),
        pixels,
        torch.randn(200, 200),
        torch.zeros(2000),
        pixels > 9,
    ):
        assert unpack(pack(x)).dtype == x.dtype and torch.equal(unpack(pack(x)), x)
    assert size_of(pack(normalised)) < 0.3 * normalised.nbytes
