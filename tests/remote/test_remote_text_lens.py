"""The text lens against a real NDIF server: `make test-remote`."""

import os
from pathlib import Path

import pytest
from remote_cases import assert_same, saved_tiny

import vlm_lens as vl

pytestmark = [
    pytest.mark.remote,
    pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`"),
]


@pytest.mark.parametrize("sandbox", [False, True], ids=["trusted", "sandboxed"])
def test_the_text_lens_agrees(samples, sandbox):
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    name = str(folder) if folder.exists() else saved_tiny(folder)
    lens = vl.probes.TextLens(top=2, words=["a", 7], tokens=("text", "last", "generated"))
    options = {"generate": {"max_new_tokens": 3, "min_new_tokens": 3}, "batch_size": 2, "progress": False}
    models = [vl.load(name, device_map="cpu"), vl.load(name, remote=vl.Remote(sandbox=sandbox, deadline=900))]
    assert_same(*(model.probe(samples[:2], lens, **options) for model in models))
