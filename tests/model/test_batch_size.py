"""`batch_size="auto"` and reading ahead, on a stand-in for a GPU."""

import threading

import numpy as np
import pytest
import torch
from fake_devices import FakeDevices

import vlm_lens as vl
from vlm_lens.errors import InputError, OutOfMemoryError
from vlm_lens.model import prefetch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
norm = vl.probe("blocks.1.hook_visual", reduce="none")(lambda x, ctx: x.norm())


@pytest.fixture
def small_gpu(monkeypatch):
    """A model whose device has room for three rows, and the sizes of the batches that it was given."""
    hf_model, processor = vl.testing.tiny("gemma3")
    layer = type(hf_model.model.language_model.layers[-1])
    forward = layer.forward
    tried = []

    def limited(self, hidden_states, *args, **kwargs):
        tried.append(len(hidden_states))
        if len(hidden_states) > 3 and hidden_states.device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, hidden_states, *args, **kwargs)

    def place():
        tried.clear()
        return vl.wrap(hf_model.to("cuda:0"), processor)

    monkeypatch.setattr(layer, "forward", limited)
    return place, tried


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(7):
        vl.testing.photo(40, 30, seed=number).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def test_auto_halves_the_batch_until_it_fits(gemma, small_gpu, files):
    place, tried = small_gpu
    expected = gemma.probe(files, {"norm": norm}, "What?")["norm"]
    with FakeDevices():
        model = place()
        found = model.probe(files, {"norm": norm}, "What?")["norm"]
        assert list(dict.fromkeys(tried)) == [7, 3, 1]
        with pytest.raises(OutOfMemoryError, match="Lower batch_size"):
            model.probe(files, {"norm": norm}, "What?", batch_size=4)
    assert (expected.meta["batch_size"], found.meta["batch_size"]) == (1, 3)
    assert list(found.data["sample"]) == list(expected.data["sample"])
    np.testing.assert_allclose(found.data, expected.data, rtol=1e-5)


def test_a_sweep_that_does_not_fit_goes_on_in_smaller_batches(gemma, small_gpu, files):
    def sweep(model):
        return model.sweep(
            files[:2], vl.edits.ablate(model, sites="blocks.[01].hook_visual", method="zero"), "What?"
        )

    place, tried = small_gpu
    expected = sweep(gemma)
    with FakeDevices():
        found = sweep(place())
    assert max(tried) > 3
    np.testing.assert_allclose(found.data, expected.data, atol=1e-5)


def test_workers_read_files_ahead_and_change_nothing(gemma, files, tmp_path, monkeypatch):
    (tmp_path / "broken.png").write_bytes(files[0].read_bytes()[:80])
    data = [*files[:3], tmp_path / "broken.png", vl.testing.photo(), files[0], *files[3:]]
    options = {"prompt": "What?", "skip_unreadable": True, "batch_size": 2}
    expected = gemma.probe(data, {"norm": norm}, **options)["norm"]
    prepare = type(gemma.adapter).prepare
    on_main = {}

    def noted(adapter, sample):
        is_main = threading.current_thread() is threading.main_thread()
        assert is_main == (adapter.processor.tokenizer is gemma.tokenizer)
        on_main[str(sample.images)] = is_main
        return prepare(adapter, sample)

    monkeypatch.setattr(type(gemma.adapter), "prepare", noted)
    monkeypatch.setattr("vlm_lens.model.feeding.count_workers", lambda device, samples: 3)
    found = gemma.probe(data, {"norm": norm}, **options)["norm"]
    assert sum(on_main.values()) == 1 < len(on_main)  # only the Pillow image
    assert found.data.equals(expected.data)
    assert found.meta["skipped"] == expected.meta["skipped"] != {}


def test_workers_are_for_long_runs_on_a_device():
    counts = [prefetch.count_workers(torch.device(d), n) for d, n in (("cpu", 99), ("cuda", 3), ("cuda", 99))]
    assert [bool(count) for count in counts] == [False, False, True]


@pytest.mark.parametrize("size", [0, "8", 2.5, None])
def test_other_sizes_are_refused(gemma, files, size):
    with pytest.raises(InputError, match="batch_size must be at least 1, or 'auto'"):
        gemma.probe(files, norm, batch_size=size)
