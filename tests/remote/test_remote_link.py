"""Slow and unsteady connections, against a stand-in server on loopback. Timeouts are scaled down."""

import io
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from remote_cases import assert_same, saved_tiny, summary
from remote_mock import Mock
from slow_link import SlowLink, certify

import vlm_lens as vl
from vlm_lens.errors import PhotoError, RemoteError
from vlm_lens.remote import client, delivery, jobs, server, shipping
from vlm_lens.remote.delivery import Delivery
from vlm_lens.remote.settings import with_budget

PROBE = vl.probe("blocks.0.hook_visual", reduce="none")(summary)
QUIET = {"progress": False}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Mock(saved_tiny(tmp_path_factory.mktemp("model"))) as mock:
        yield mock
        mock.shutdown()


@pytest.fixture
def mock(running, tmp_path, monkeypatch):
    running.reset()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(client, "LEAST_SECONDS", 0)
    return running


@pytest.fixture
def echo(mock, monkeypatch):
    """Sends bytes to a server whose reply is those bytes. Returns every status that was shown."""

    def run_there(traced, blob):
        return torch.frombuffer(bytearray(blob), dtype=torch.uint8)[: mock.reply_bytes].clone()

    def send(size, stored, host=mock.host, reply_bytes=1000, **settings):
        mock.reply_bytes, blob = reply_bytes, np.random.default_rng(0).bytes(size)
        job = Delivery(
            server.Server(vl.Remote(host, **settings), mock.name, None), blob, {}, stored, lambda: blob
        )
        shown = []
        while not job.wait(0.01):
            shown.append(job.status)
        assert job.reply().numpy().tobytes() == blob[:reply_bytes]
        return shown

    monkeypatch.setattr("remote_mock.run_here", run_there)
    return send


def served(mock, **settings):
    return vl.load(mock.name, remote=vl.Remote(mock.host, **settings))


@pytest.mark.parametrize(("scheme", "stored"), [("https", True), ("http", False)])
def test_an_upload_outlasts_every_timeout_and_is_sent_once(mock, echo, tmp_path, monkeypatch, scheme, stored):
    monkeypatch.setattr(delivery, "STALL", 2.5)
    mock.ping_seconds = 1
    context = certify(tmp_path, monkeypatch) if scheme == "https" else None
    with SlowLink(mock.host, 4e6, context) as link:  # so 4 s, of which the system's buffers hide one
        shown = echo(16_000_000, stored, link.host, deadline=3.5)
    assert link.posts == mock.requests == 1 and link.upload_seconds > 3.5
    assert len({status for status in shown if status.startswith("sending") and "of 16.0MB" in status}) > 3


@pytest.mark.skipif("SLOW_LINK" not in os.environ, reason="takes 3 minutes: set SLOW_LINK=1")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upload_of_90_seconds_needs_no_setting(mock, echo, tmp_path, monkeypatch, scheme):
    context = certify(tmp_path, monkeypatch) if scheme == "https" else None
    with SlowLink(mock.host, 250_000, context) as link:
        echo(23_000_000, True, link.host)
    print(f"\n{scheme}: {link.posts} upload of {link.upload_seconds:.0f} s")
    assert link.posts == mock.requests == 1 and link.upload_seconds >= 90


@pytest.mark.parametrize("stored", [False, True])
def test_a_job_whose_acceptance_is_lost_is_not_sent_again(mock, echo, stored):
    mock.script = ["mute"]
    echo(1000, stored)
    assert mock.requests == 1


def test_a_stored_job_outlasts_outages_and_its_download_resumes(mock, echo):
    mock.faults, mock.piece = [503, 502], 40_000
    echo(100_000, stored=True, reply_bytes=100_000)
    assert mock.requests == 1 and not mock.faults


def test_a_reply_that_cannot_be_fetched_is_an_error_and_no_second_job(mock, echo):
    mock.piece = 0
    with pytest.raises(RemoteError, match=r"still fails.*object store, 127"):
        echo(1000, stored=True, retry_seconds=3)
    assert mock.requests == 1


def test_the_deadline_covers_the_download(mock, echo):
    with SlowLink(mock.host, 50_000) as link:
        mock.store = link.host
        with pytest.raises(RemoteError, match=r"still receiving .* of 2.00MB"):
            echo(2_000_000, stored=True, reply_bytes=2_000_000, deadline=4)
    assert mock.requests == 1


def test_a_job_whose_socket_is_lost_goes_again_as_a_stored_one(mock, photos, monkeypatch):
    """The server must know that it is one, or it could end so soon that its status stays "queued"."""
    make_request, told = shipping.make_request, []

    def noted(traced, layout, *rest):
        told.append(layout["stored"])
        return make_request(traced, layout, *rest)

    monkeypatch.setattr(shipping, "make_request", noted)
    mock.script, mock.stored = ["cut"], {}
    served(mock).probe(photos[0], PROBE, **QUIET)
    assert told == [False, True] and mock.requests == 2 and len(mock.stored) == 1


def test_a_job_that_its_hooks_make_large_is_stored(mock, photos):
    ballast = torch.randn(400_000)
    model, mock.stored = served(mock), {}
    hooks = [("blocks.0.hook_visual", lambda x, hook: x + ballast[0])]
    model.run_with_hooks(model.prepare(photos[0], "What?"), hooks)
    assert mock.requests == len(mock.stored) == 1


def test_a_large_job_is_stored_and_still_prints(mock, gemma, photos, capsys):
    ballast = torch.randn(400_000)

    @vl.probe("blocks.0.hook_visual")
    def talks(x, ctx):
        print("It holds", len(ballast))
        return x.sum()

    mock.stored = {}
    served(mock).probe(photos[0], talks, **QUIET)
    assert len(mock.stored) == 1 and capsys.readouterr().out == "It holds 400000\n"


@pytest.mark.filterwarnings("ignore:The probes alone")
def test_the_next_job_arrives_while_one_runs_and_results_keep_their_order(mock, gemma, photos, monkeypatch):
    work, is_first, second_is_done = mock.work, threading.Lock(), threading.Event()

    def second_first(outcome, blob):
        if is_first.acquire(blocking=False):
            assert second_is_done.wait(60)
        response = work(outcome, blob)
        second_is_done.set()
        return response

    monkeypatch.setattr(mock, "work", second_first)
    monkeypatch.setattr(jobs.Jobs, "_take", lambda self, waiting: waiting.take(float("inf"), 2))
    # Each job does one of its two photos, so what it leaves must come before the job ahead.
    results = served(mock, job_seconds=0, deadline=50).probe(photos, PROBE, **QUIET)
    assert_same(gemma.probe(photos, PROBE, **QUIET), results)
    assert mock.requests == 4


@pytest.mark.filterwarnings("ignore:The probes alone")
def test_a_bad_photo_further_on_loses_no_job(mock, photos):
    model = served(mock, job_bytes=1)
    with pytest.raises(PhotoError):
        model.probe(iter([*photos[:2], vl.Sample(b"no photo")]), PROBE, **QUIET)
    assert mock.requests == 1
    model.probe(iter(photos[:2]), PROBE, **QUIET)
    assert mock.requests == 2


@pytest.mark.filterwarnings("ignore:The probes alone")
def test_a_jobs_progress_shows_while_the_next_is_prepared(mock, photos, monkeypatch):
    shown = []
    monkeypatch.setattr("vlm_lens.model.run_loop.RunLoop.tell", lambda loop, status: shown.append(status))
    served(mock, job_bytes=1).probe(photos[:3], PROBE, **QUIET)
    assert shown[0] == "preparing photos" and shown[1].startswith("job 1: ") and "job 2" not in shown[1]


def test_a_small_job_tries_files_before_a_large_one_is_sent(mock, gemma, photos, monkeypatch):
    monkeypatch.setattr(jobs, "TRIAL_BYTES", 0)
    photos[0].save(file := io.BytesIO(), "JPEG")
    model = served(mock)
    for requests in (2, 3):
        model.probe([vl.Sample(file.getvalue())], PROBE, **QUIET)
        assert mock.requests == requests and model.runner.client.takes_files


def test_a_cancelled_job_stops_its_upload(mock):
    with SlowLink(mock.host, 1e6) as link:
        job = Delivery(server.Server(vl.Remote(link.host), mock.name, None), bytes(10**8), {}, True, bytes)
        while not link.posts:
            time.sleep(0.01)
        job.cancel()
        assert job.wait(30) and not mock.requests


def test_the_memory_budget_is_what_ndif_leaves_beside_the_model(gemma):
    sizes = [with_budget(vl.Remote(), parameters).server_bytes for parameters in (4.3e9, 12.2e9, 27.4e9)]
    assert [round(size / 1e8) for size in sizes] == [18, 42, 87]
    for given, expected in ((0, 500 * 2**20), (3e9, 3e9)):
        model = vl.wrap(gemma.hf_model, gemma.processor, remote=vl.Remote("local", server_bytes=given))
        assert model.remote.server_bytes == pytest.approx(expected, rel=0.01)
