"""Word maps on the remote path: in this process, and against the server of `make test-remote`."""

import os
from pathlib import Path

import numpy as np
import pytest
from remote_cases import saved_tiny
from word_cases import assert_same_words

import vlm_lens as vl
from vlm_lens.probes.word_maps import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WITHOUT_GRADIENTS = ["contrast", "relative", "attention", "choosing_attention", "lens"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl", "mllama", "hybrid"])
def test_the_remote_path_gives_the_local_maps(tiny, samples, family):
    remote = vl.wrap(*vl.testing.tiny(family), remote="local")
    assert_same_words(tiny(family), remote, samples, ["contrast", "lens", "attention_gradient", "gradcam"])


@pytest.mark.remote
@pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`")
@pytest.mark.parametrize("sandbox", [False, True], ids=["trusted", "sandboxed"])
def test_a_server_gives_the_local_maps(samples, sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    name = str(folder) if folder.exists() else saved_tiny(folder)
    local = vl.load(name, device_map="cpu")
    remote = vl.load(name, remote=vl.Remote(sandbox=sandbox))
    data, maps = assert_same_words(local, remote, samples, WITHOUT_GRADIENTS if sandbox else list(METHODS))
    if not sandbox:
        here, there = (vl.score_deletion(model, maps, data, progress=False) for model in (local, remote))
        np.testing.assert_allclose(there.data, here.data, atol=1e-4)


def test_a_dry_run_counts_the_reply_that_gradients_need(photos):
    remote = vl.wrap(*vl.testing.tiny("llava"), remote="local")
    probes = {method: vl.probes.WordMaps(method) for method in ("contrast", "gradcam")}
    short, long = (
        vl.dry_run.probe(remote, photos[:1], probes, generate={"max_new_tokens": n}) for n in (1, 3)
    )
    assert all(more.down > fewer.down for fewer, more in zip(short.stages, long.stages, strict=True))
