"""Files never run code. Each of these would only make a folder called `ran`."""

import base64
import io
import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from faults import (
    assert_trained,
    train,
)
from faults import here as here
from PIL import Image
from stored import make

import vlm_lens as vl
from vlm_lens.data.previews import PREFIX, open_preview
from vlm_lens.errors import FileFormatError, InputError, LimitError

pytestmark = pytest.mark.filterwarnings("ignore")


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("lens.pt", lambda: vl.load_jacobian_lens("lens.pt", make.load())),
        ("lens.pt", lambda: vl.load_transport("lens.pt")),
        ("results-1/results.safetensors", lambda: vl.load_results("results-1")),
        ("study-1/transports/ridge.safetensors", lambda: vl.load_study("study-1").transport("ridge")),
        *(
            (f"training-1/tune/checkpoint-2/{name}", train)
            for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth")
        ),
    ],
)
def test_a_pickle_is_refused_and_not_run(path, read, monkeypatch):
    monkeypatch.setenv(
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1"
    )  # which some other packages tell people to set
    torch.save({"J": Code()}, path)
    with pytest.raises(FileFormatError):
        read()
    assert not Path("ran").exists()
    torch.load(io.BytesIO(Path(path).read_bytes()), weights_only=False)  # as a careless reader would
    assert Path("ran").exists()


def test_weights_and_trainer_arguments_as_pickles_are_not_run():
    torch.save(Code(), "training-1/tune/checkpoint-2/training_args.bin")
    assert_trained(train())
    Path(make.MODEL, "model.safetensors").unlink()
    torch.save({"weight": Code()}, Path(make.MODEL, "pytorch_model.bin"))
    with pytest.raises(Exception, match=r"Weights only load failed|Can't load"):
        make.load()
    assert not Path("ran").exists()


def test_a_config_is_not_run():
    Path("config.yaml").write_text("out: !!python/object/apply:os.mkdir [ran]")
    with pytest.raises(InputError, match="YAML"):
        vl.paradigms.train("config.yaml")
    assert not Path("ran").exists()


def test_code_in_a_models_folder_is_neither_run_nor_offered(monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "no")
    Path(make.MODEL, "load_vlm_lens.py").write_text("import os\nos.mkdir('ran')\n")
    make.load()
    vl.paradigms.save_language_model(make.MODEL, "out")
    config = {"model_type": "its_own", "auto_map": {"AutoConfig": "load_vlm_lens.Config"}}
    Path(make.MODEL, "config.json").write_text(json.dumps(config))
    for load in (make.load, lambda: vl.paradigms.build("in-ct", make.MODEL, make.MODEL)):
        with pytest.raises(vl.VLMLensError, match="custom code"):
            load()
    assert not asked and not Path("ran").exists()


def test_a_results_photo_is_read_only_as_a_jpeg():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "EPS")  # which Pillow would hand to Ghostscript
    with pytest.raises(FileFormatError, match="damaged"):
        open_preview({"uri": PREFIX + base64.b64encode(file.getvalue()).decode()})


def test_a_small_lens_file_that_unpacks_to_much_is_refused(monkeypatch):
    model = make.load()
    torch.save({"J": {0: torch.zeros(1).expand(10**6, 10**6)}}, "view.pt")
    torch.save({"J": {0: torch.eye(8)}, "more": torch.zeros(10**5)}, "plain.pt")
    with (
        zipfile.ZipFile("plain.pt") as plain,
        zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    monkeypatch.setattr(vl.limits, "artifact_bytes", 10**5)
    for name in ("view.pt", "packed.pt"):
        with pytest.raises(LimitError, match="artifact_bytes"):
            vl.load_jacobian_lens(name, model)
