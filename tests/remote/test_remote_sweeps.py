"""Head sweeps, optional sites and traces against a real NDIF server: `make test-remote`."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from remote_cases import saved_tiny
from torch.testing import assert_close

import vlm_lens as vl

pytestmark = [
    pytest.mark.remote,
    pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
A, B = (vl.testing.photo(64, 48, seed=seed) for seed in range(2))
QUESTION = "Is there a cat?"
INSIDE = ["blocks.1.attn.hook_attn_scores", "blocks.1.attn.hook_z", "blocks.2.attn.hook_result"]


@pytest.fixture(scope="module")
def name():
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    return str(folder) if folder.exists() else saved_tiny(folder)


@pytest.fixture(scope="module")
def local(name):
    return vl.load(name, device_map="cpu")


@pytest.fixture(params=[False, True], ids=["trusted", "sandboxed"])
def served(request, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return vl.load(name, remote=vl.Remote(sandbox=request.param))


def half(x, ctx):
    return x / 2


def test_a_head_sweep_equals_the_local_one(local, served):
    options = {"by": ("site", "head"), "objective": vl.logit_difference(local, "Y", "N"), "progress": False}
    for method in ("exact",) if served.remote.sandbox else ("exact", "attribution"):
        expected = local.sweep(A, vl.edit(INSIDE)(half), QUESTION, method=method, **options).data
        found = served.sweep(A, vl.edit(INSIDE)(half), QUESTION, method=method, batch_size=7, **options).data
        assert abs(expected).max("head").min() > 1e-3
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_trace_runs_on_the_server(local, served):
    batch, factor = local.prepare(A, QUESTION), 3
    with served.trace(served.prepare(A, QUESTION)) as trace:
        trace["blocks.0.hook_visual"] = trace["blocks.0.hook_visual"] * factor
        trace["blocks.1.attn.hook_attn_scores"][:, 2] = 0
        pattern = trace["blocks.1.attn.hook_pattern"].save()
        trace["blocks.2.hook_resid_mid"][:, -1] = 0
        last = trace.logits[0, -1].save()
    hooks = [
        ("blocks.0.hook_visual", lambda x, hook: x * factor),
        ("blocks.1.attn.hook_attn_scores", lambda x, hook: x.index_fill(1, torch.tensor(2), 0)),
        ("blocks.2.hook_resid_mid", lambda x, hook: x.index_fill(1, torch.tensor(x.shape[1] - 1), 0)),
    ]
    logits, cache = local.run_with_cache(batch, "blocks.1.attn.hook_pattern", fwd_hooks=hooks)
    assert_close(last, logits[0, -1], atol=1e-4, rtol=1e-4)
    assert_close(pattern, cache["pattern", 1], atol=1e-4, rtol=1e-4)


def test_a_jacobian_from_copies_of_one_photo_equals_the_local_one(local, name):
    site = "blocks.1.hook_visual"
    served = vl.load(name, remote=True)
    options = {"method": "jacobian", "sites": site, "sweeps": 1, "progress": False}
    basis = torch.eye(local.cfg.d_model)
    found = vl.fit_transport(served, [B], batch_size=8, **options)[site](basis)
    assert_close(found, vl.fit_transport(local, [B], **options)[site](basis), atol=1e-4, rtol=1e-3)
