"""SAEs on a real NDIF server, which has no SAELens: `make test-remote`."""

import os
from pathlib import Path

import pytest
import xarray as xr
from remote_cases import saved_tiny

import vlm_lens as vl

pytestmark = [
    pytest.mark.remote,
    pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def test_a_sandbox_reads_and_edits_as_we_do(photos, tmp_path):
    pytest.importorskip("sae_lens")
    from sae_cases import measured

    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    name = str(folder) if folder.exists() else saved_tiny(folder)
    there = measured(
        vl.load(name, remote=vl.Remote(sandbox=True, deadline=900, checkpoints=tmp_path)), photos
    )
    here = measured(vl.load(name, device_map="cpu"), photos)
    for probe in here:
        xr.testing.assert_allclose(there[probe].dataset, here[probe].dataset, rtol=1e-3, atol=1e-4)
