"""Training with SAELens on collected activations."""

import pytest
import torch

import vlm_lens as vl
from vlm_lens.errors import InputError

sae_lens = pytest.importorskip("sae_lens")
pytestmark = pytest.mark.slow
SITE = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def stored(tiny, photos, tmp_path_factory):
    return tiny("idefics3").collect(photos, SITE, tmp_path_factory.mktemp("acts"), progress=False)


def config(model, kind=sae_lens.TopKTrainingSAEConfig, **options):
    settings = {"d_in": model.adapter.d_model, "normalize_activations": "expected_average_only_in"}
    return kind(d_sae=32, k=4, **settings | options)


def test_training_learns_the_chosen_rows_and_saves_what_saelens_reads(tiny, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.log", None)
    monkeypatch.setattr("wandb.init", None)
    model = tiny("idefics3")
    image = (stored.index()["role"] == "image").to_numpy(copy=True)
    x = torch.as_tensor(stored[SITE][:])
    before = torch.get_rng_state()
    with torch.no_grad():  # as notebooks often have it
        sae = vl.sae.train(model, stored, config(model), tmp_path, rows=image, epochs=80, lr=1e-2)
    assert torch.equal(before, torch.get_rng_state())
    missed = (sae.reconstruct(x) - x).square().sum(-1) / x.square().sum(-1)
    assert missed[image].mean() < 0.2 < missed[~image].mean()
    torch.testing.assert_close(sae.encode(x), sae_lens.SAE.load_from_disk(tmp_path).encode(x))
    assert sae.site == SITE and len(sae.photos) == 4


def test_a_seed_repeats_and_a_taken_folder_is_refused(tiny, stored, tmp_path):
    model = tiny("idefics3")

    def train(**options):
        batchwise = config(model, sae_lens.BatchTopKTrainingSAEConfig)
        return vl.sae.train(model, stored.path, batchwise, tmp_path, epochs=2, batch_size=16, **options).meta

    first = train()
    assert first["architecture"] == "jumprelu"
    with pytest.raises(InputError, match="overwrite"):
        train()
    assert train(overwrite=True) == first != train(overwrite=True, seed=1)


def test_the_sae_knows_its_model_by_the_weights(tiny, stored, tmp_path):
    model = tiny("idefics3")
    vl.sae.train(model, stored, config(model), tmp_path, epochs=1)
    tuned = vl.wrap(*vl.testing.tiny("idefics3"))
    vl.sae.load(tuned, tmp_path)
    tuned.hf_model.lm_head.weight.data += 0.01
    with pytest.raises(InputError, match="other weights in lm_head"):
        vl.sae.load(tuned, tmp_path)
    with pytest.raises(InputError, match="other weights"):
        vl.sae.train(tuned, stored, config(model), tmp_path / "other")


def test_what_cannot_be_trained_is_refused(tiny, stored, photos, tmp_path):
    model = tiny("idefics3")
    pooled = model.collect(photos[:1], SITE, tmp_path / "pooled", pool="mean", progress=False)
    for message, source, given, options in [
        ("pooled", pooled, config(model), {}),
        ("d_in=3", stored, config(model, d_in=3), {}),
        ("one of SAELens's", stored, {"k": 4}, {}),
        ("at least one row", stored, config(model), {"rows": stored.index()["role"] == "answer"}),
        ("doesn't take", stored, config(model), {"learning_rate": 1}),
    ]:
        with pytest.raises(InputError, match=message):
            vl.sae.train(model, source, given, tmp_path / "sae", **options)
