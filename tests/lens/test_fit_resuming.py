"""A fit with `out=`: stopped, killed, repeated and shared."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import vlm_lens as vl
from vlm_lens.errors import InputError, PhotoError
from vlm_lens.lens import fit_run

SITES = ["vision_encoder.encoder_layers.1.hook_resid_post", "blocks.0.hook_visual"]
PHOTOS = 10
# The first child is killed at its ninth photo. The other two share a fit, and meet in a file.
SCRIPT = """
import os, signal, sys, torch, vlm_lens as vl
from vlm_lens.storage.checkpoints import Checkpoints
root, *sites = sys.argv[1:]
model = vl.wrap(*vl.testing.tiny("gemma3"))
fit, collate, seen = vl.fit_transport, model.adapter.collate, []
def counted(items):
    seen.extend(items)
    return collate(items) if len(seen) < 9 else os.kill(os.getpid(), signal.SIGKILL)
model.adapter.collate = counted
for rank in (None, 0, 1):
    if os.fork():
        continue
    Checkpoints.is_due = True
    if rank is not None:
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
        torch.distributed.init_process_group("gloo", f"file://{root}/meeting", world_size=2, rank=rank)
    out = f"{root}/{'killed' if rank is None else 'shared'}.safetensors"
    fit(model, f"{root}/photos", "blend", sites, sweeps=1, progress=False, out=out)
    os.write(1, f"ran {len(seen)}\\n".encode())
    os._exit(0)
print("ended", sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(3)))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(PHOTOS):
        vl.testing.photo(seed=seed).save(tmp_path / f"photos/{seed}.png")
    return tmp_path / "photos"


@pytest.fixture
def passes(gemma, monkeypatch):
    """One entry for each sample that the model is given."""
    seen = []
    collate = gemma.adapter.collate
    monkeypatch.setattr(gemma.adapter, "collate", lambda items: seen.extend(items) or collate(items))
    return seen


def fit(model, photos, method="blend", **options):
    return vl.fit_transport(model, photos, method, SITES, sweeps=1, progress=False, **options)


def assert_same(one, other):
    assert one.meta == other.meta
    for site in SITES:
        torch.testing.assert_close(one[site].parts, other[site].parts, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and keeps to Linux's loopback interface")
@pytest.mark.slow
def test_a_killed_fit_resumes_and_two_processes_share_one(gemma, folder, passes, tmp_path):
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
    }
    arguments = [sys.executable, "-c", SCRIPT, str(tmp_path), *SITES]
    done = subprocess.run(arguments, env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert f"ended {[-signal.SIGKILL.value, 0, 0]}" in done.stdout, done.stderr
    assert done.stdout.count("ran 5") == 2
    resumed = fit(gemma, folder, out=tmp_path / "killed.safetensors")
    assert len(passes) == 2
    plain = fit(gemma, folder)
    assert_same(resumed, plain)
    assert_same(vl.load_transport(tmp_path / "shared.safetensors"), plain)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("method", "stop", "left"), [("tuned", 8, 2), ("blend", 18, 2), ("blend", 8, 12)])
def test_an_interrupt_in_either_pass_loses_nothing(
    gemma, folder, passes, tmp_path, monkeypatch, method, stop, left
):
    monkeypatch.setattr(fit_run, "RECORD_BYTES", 0)
    out = tmp_path / "fit.safetensors"
    collate = gemma.adapter.collate

    def interrupted(items):
        if len(passes) == stop:
            raise KeyboardInterrupt
        return collate(items)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gemma.adapter, "collate", interrupted)
        fit(gemma, folder, method, out=out)
    with pytest.raises(InputError, match="another run"):
        fit(gemma, folder, method, out=out, limit=9)
    resumed = fit(gemma, folder, method, out=out)
    assert len(passes) == stop + left
    assert_same(resumed, fit(gemma, folder, method))


def test_a_finished_fit_is_returned_and_another_is_refused(gemma, folder, passes, tmp_path):
    out = tmp_path / "fit.safetensors"
    first = fit(gemma, folder, "ridge", out=out, rank=2, half=True)
    assert first[SITES[0]].parts["down"].dtype == torch.float16
    assert_same(fit(gemma, folder, "ridge", out=out, rank=2, half=True), first)
    assert len(passes) == PHOTOS
    vl.testing.photo(seed=99).save(folder / "0.png")
    with pytest.raises(InputError, match="overwrite"):
        fit(gemma, folder, "ridge", out=out, rank=2, half=True)
    assert fit(gemma, folder, "ridge", out=out, overwrite=True).photos != first.photos
    with pytest.raises(InputError, match="Give out="):
        fit(gemma, folder, "ridge", rank=2)


def test_a_damaged_last_photo_costs_no_work(gemma, folder, passes, tmp_path):
    out = tmp_path / "fit.safetensors"
    whole = (folder / "9.png").read_bytes()
    (folder / "9.png").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(PhotoError, match=r"9\.png"):
        fit(gemma, folder, out=out)
    assert not passes
    (folder / "9.png").write_bytes(whole)
    assert len(fit(gemma, folder, out=out).photos) == PHOTOS


def test_each_photo_is_preprocessed_once(gemma, folder, monkeypatch):
    encoded = []
    encode = gemma.adapter.encode
    monkeypatch.setattr(
        gemma.adapter, "encode", lambda text, photos: encoded.extend(photos) or encode(text, photos)
    )
    fit(gemma, folder)
    assert len(encoded) == PHOTOS + 1  # the first also tells whether the activations will fit in memory
