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


def measured(model, photos):
    from sae_cases import both

    saes = {kind: both(model, kind)[1] for kind in ("standard", "jumprelu", "topk")}
    edits = [
        vl.edits.steer_features(model, saes["standard"], 3, by=0.2),
        vl.edits.ablate_features(model, saes["topk"], range(20), tokens="all"),
        vl.edits.splice(model, saes["jumprelu"], lambda features, ctx: 2 * features),
    ]
    probes = {
        "error": vl.probes.Reconstruction(saes["jumprelu"]),
        "top": vl.probes.TopPatches(saes["topk"], top=2, words=0),
        "maps": vl.probes.FeatureMaps(saes["standard"], [3, 4]),
        "neurons": vl.probes.TopPatches("blocks.2.mlp.hook_post", [0, 1], top=2, words=2),
    }
    return model.probe(photos[:2], probes, edits=edits, progress=False)


def test_a_sandbox_reads_and_edits_as_we_do(photos, tmp_path):
    pytest.importorskip("sae_lens")
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "tiny"
    name = str(folder) if folder.exists() else saved_tiny(folder)
    there = measured(
        vl.load(name, remote=vl.Remote(sandbox=True, deadline=900, checkpoints=tmp_path)), photos
    )
    here = measured(vl.load(name, device_map="cpu"), photos)
    for probe in here:
        xr.testing.assert_allclose(there[probe].dataset, here[probe].dataset, rtol=1e-3, atol=1e-4)
