"""`make gpu` and the rehearsal that it runs, as far as a CPU can show. Nothing is timed."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf

import vlm_lens as vl
from vlm_lens.model.footprint import weight_bytes
from vlm_lens.testing.large import gemma3_27b, with_random_weights

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
GPU = runpy.run_path(str(BENCHMARKS / "gpu.py"))


def test_it_refuses_a_machine_without_a_gpu_or_with_too_small_a_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"needs a CUDA device.*--small"):
        GPU["gpu_steps"]()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8e9, 8e9))
    with pytest.raises(SystemExit, match="16 GB free on a card"):
        GPU["gpu_steps"]()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9, 80e9))
    assert GPU["gpu_steps"]()["Memory"][-2:] == ["--layers", "62"]


def test_the_layers_that_it_chooses_leave_the_room_that_it_says():
    layers, spare = GPU["layers_within"](40e9)
    config, _ = gemma3_27b(layers)
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=config.dtype)
    assert 2 < layers < 62 and 40e9 - weight_bytes(model) == pytest.approx(spare, rel=0.01)


def test_a_step_that_fails_or_hangs_is_named_and_the_rest_is_kept(tmp_path):
    steps = {"fails": ["-c", "exit(3)"], "passes": ["-c", "print('a figure')"]}
    assert GPU["run_steps"](steps, 500, tmp_path / "gpu.txt") == {"fails": "failed with status 3"}
    assert "a figure" in (tmp_path / "gpu.txt").read_text()
    assert GPU["run_step"](["-c", "import time; time.sleep(500)"], 0.1, print) == "ran out of time"


def test_random_weights_are_all_set_and_tied():
    config, processor = vl.testing.FAMILIES["gemma3"]()
    hf_model = with_random_weights(config)
    model = vl.wrap(hf_model, processor)
    assert hf_model.lm_head.weight is hf_model.get_input_embeddings().weight
    logits = [model(model.prepare(vl.testing.photo(seed=seed)))[0, -1] for seed in range(2)]
    assert logits[0].isfinite().all() and not torch.equal(*logits)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.filterwarnings("ignore")
def test_every_stage_of_the_rehearsal_runs_and_its_cap_holds(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(str(BENCHMARKS / "rehearsal.py"))
    script["main"](script["parse"](["--tiny", "--whole-products", *script["STAGES"]]))
    printed = capsys.readouterr()
    assert all(f"| {name} |" in printed.out for name in script["STAGES"]) and "FAILED" not in printed.err
    with pytest.raises(RuntimeError, match="allocate"):
        script["ProcessMemory"](1e9).peak(lambda: torch.empty(2**31, dtype=torch.uint8))
