"""Runs docs/notebooks/ in Jupyter kernels, on the manual's tiny models. Only their settings are changed."""

import base64
import io
import os
import re
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
from docs_folder import SMOLVLM, write_data, write_models
from PIL import Image

import vlm_lens as vl

NOTEBOOKS = {path.stem[2:]: path for path in sorted(Path(__file__).parents[1].glob("docs/notebooks/*.ipynb"))}
GEMMA = "google/gemma-3-27b-it"
LENS = {"TRANSPORT": "transport.safetensors"}
STUDY = {"DOWNLOAD": False, "FIT": 4, "HELDOUT": 3, "MIN_PHOTOS": 1}
SMALL = {
    "first-look": LENS,
    "writing-a-probe": {},
    "concept-study": {
        **STUDY,
        "CAUSAL_PHOTOS": 1,
        "SITES": ["vision_projector.hook_out", "blocks.27.hook_visual"],
    },
    "comparing-paradigms": {
        **{"VARIANTS": ["in-ct", "lw-at", "lw-gc"], "STEPS": 2},
        **{"TRAINING_PICTURES": 16, "HELDOUT_PICTURES": 6, "EDITED_PICTURES": 2},
    },
    "causal-tests": {
        **LENS,
        "LAYERS": [0, 14, 28],
        "WORD_SITES": ["blocks.3.hook_visual", "blocks.7.hook_visual"],
    },
    "gemma-on-ndif": {**STUDY, "HOST": "local"},
}
# In order, what each notebook must show: pictures, tables and pages.
SHOWN = {
    "first-look": "table picture page picture picture table picture",
    "writing-a-probe": "picture table picture picture picture picture",
    "concept-study": "picture table page picture picture table picture",
    "comparing-paradigms": "picture table picture picture picture table picture",
    "causal-tests": "picture picture picture picture picture picture",
    "gemma-on-ndif": "table picture picture picture table table picture table page",
}
# What so few photos, random weights and a newly started server are rightly warned of.
EARNED = ["With only 3 held-out photo", "The unedited model gives 'Yes'", "so it is asked to load it"]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_models(root)
    model = vl.load(root / SMOLVLM, untiled=True)
    sites = ["vision_projector.hook_out", *(f"blocks.{layer}.hook_visual" for layer in (3, 7, 29))]
    transport = vl.fit_transport(model, vl.data.example_photos(), "ridge", sites, progress=False)
    transport.save(root / LENS["TRANSPORT"])
    return root


@pytest.fixture
def folder(hub, tmp_path, monkeypatch):
    write_data(tmp_path)
    for path in hub.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    return tmp_path


def settings_cell(notebook):
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    return cell


def run(name, folder, **settings):
    """Every output of the notebook, in order."""
    notebook, defaults = nbformat.read(NOTEBOOKS[name], as_version=4), {}
    exec((cell := settings_cell(notebook)).source, defaults)
    assert settings.keys() <= defaults.keys()
    cell.source += "".join(f"\n{setting} = {value!r}" for setting, value in settings.items())
    cell.source += f"\n__import__('os').environ['XDG_CACHE_HOME'] = {str(folder)!r}"  # for remote jobs
    nbclient.execute(notebook, cwd=str(folder), timeout=1800)
    nbformat.write(notebook, folder / "executed.ipynb")  # to look at after a failure
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(output):
    data = output.get("data", {})
    html = data.get("text/html", "")
    if "<iframe" in html:
        return "page"
    if found := re.search(r'<img[^>]* src="data:image/png;base64,([^"]+)', html):
        data = {"image/png": found[1]}
    if "image/png" in data:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB"))
        return "picture" if np.ptp(pixels, axis=-1).max() > 50 else "empty axes"  # which have no colour
    return "table" if "<td" in html or html.startswith("<pre>") else None


def assert_shows(name, outputs):
    stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert re.sub(rf".*UserWarning: .*({'|'.join(EARNED)}).*\n.*\n", "", stderr) == ""
    assert list(filter(None, map(shown, outputs))) == SHOWN[name].split()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_runs_and_shows_its_results_without_warnings(name, folder):
    assert_shows(name, run(name, folder, **SMALL[name]))


@pytest.mark.parametrize("name", SMALL)
def test_a_notebook_is_stored_clean_with_its_settings_first(name):
    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0] is settings_cell(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code)


@pytest.mark.remote
@pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`")
def test_the_gemma_notebook_runs_in_the_servers_sandbox(hub, folder):
    settings = {**STUDY, "MODEL": str(hub / GEMMA), "HOST": os.environ["NDIF_HOST"], "SANDBOX": True}
    assert_shows("gemma-on-ndif", run("gemma-on-ndif", folder, **settings))
