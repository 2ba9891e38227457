"""Photos as files, stored jobs and slow links, against a real NDIF server: `make test-remote`."""

import io
import os
from pathlib import Path

import pytest
import torch
from remote_cases import EDITS, assert_same, saved_tiny
from slow_link import SlowLink, certify

import vlm_lens as vl
from vlm_lens.remote import client

pytestmark = [
    pytest.mark.remote,
    pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
QUIET = {"progress": False}
FINAL = vl.probe("blocks.3.hook_resid_post", ("last", "generated"), reduce="none")(lambda x, ctx: x)


@pytest.fixture
def name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    return str(folder) if folder.exists() else saved_tiny(folder)


@pytest.fixture
def files(photos):
    saved = [io.BytesIO() for _ in photos]
    for photo, file in zip(photos, saved, strict=True):
        photo.save(file, "JPEG")
    return [vl.Sample(file.getvalue()) for file in saved]


@pytest.mark.parametrize("sandbox", [False, True], ids=["trusted", "sandboxed"])
def test_files_in_stored_jobs_agree_through_a_cached_reply(name, files, sandbox, monkeypatch):
    monkeypatch.setattr(client, "STORED_BYTES", 0)
    monkeypatch.setattr("vlm_lens.remote.jobs.room_for_samples", lambda *_: 0)  # a batch a job
    model = vl.load(name, remote=vl.Remote(sandbox=sandbox, deadline=900))
    options = {"edits": EDITS[:2], "generate": {"max_new_tokens": 4}, "batch_size": 2, **QUIET}
    assert_same(*(m.probe(files, FINAL, **options) for m in (vl.load(name, device_map="cpu"), model)))
    assert model.runner.client.takes_files and model.runner.client.jobs == 2


@pytest.mark.skipif("SLOW_LINK" not in os.environ, reason="takes 3 minutes: set SLOW_LINK=1")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upload_of_90_seconds_completes_and_is_sent_once(name, files, scheme, tmp_path, monkeypatch):
    ballast = torch.randint(256, (23_000_000,), dtype=torch.uint8)
    probe = vl.probe("blocks.1.hook_visual")(lambda x, ctx: x.norm() + ballast[-1])
    context = certify(tmp_path, monkeypatch) if scheme == "https" else None
    with SlowLink(os.environ["NDIF_HOST"], 250_000, context) as link:
        results = vl.load(name, remote=link.host).probe(files, probe, **QUIET)
    print(f"\n{scheme}: {link.posts} upload of {link.upload_seconds:.0f} s")
    assert_same(vl.load(name, device_map="cpu").probe(files, probe, **QUIET), results)
    assert link.posts == 1 and link.upload_seconds >= 90
