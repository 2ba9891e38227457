"""Scores of word maps and of word confidence, against answers worked out by hand or in plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import vlm_lens as vl
from vlm_lens.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}


@pytest.fixture(scope="module")
def llava(tiny):
    return tiny("llava")


@pytest.fixture(scope="module")
def sample():
    """Its patches are 10 pixels square, 8 by 8. The ox fills patch 0 and half of patch 1, and the cat patch 27."""
    ox = np.zeros((80, 80), dtype=bool)
    cat = ox.copy()
    ox[:10, :15] = True
    cat[30:40, 30:40] = True
    return vl.Sample(vl.testing.photo(80, 80), "What?", "Big ox, cats", labels={"big ox": ox, "cat": cat})


@pytest.fixture(scope="module")
def maps(llava, sample):
    return llava.probe(sample, vl.probes.WordMaps(), **QUIET)["word_maps"]


def with_values(result, values):
    data = result.data
    return replace(
        result,
        dataset=result.dataset.assign({data.name: data.copy(data=np.broadcast_to(values, data.shape))}),
    )


def test_masks_score_the_top_patch_beside_chance_and_the_centre(maps, sample):
    given = {"second": with_values(maps, np.eye(64)[1]), "flat": with_values(maps, 1.0)}
    scored = vl.score_masks(given, [sample])
    assert scored["text"].values.tolist() == ["big ox", "cat"]
    assert scored["map"].values.tolist() == ["second", "flat", "chance", "centre"]
    np.testing.assert_allclose(scored.data, [[0.5, 1.5 / 64, 1.5 / 64, 0], [0, 1 / 64, 1 / 64, 0.25]])
    assert scored.sem.isnull().all()  # one photo


def test_masks_of_several_photos(llava, sample):
    both = replace(sample, images=[sample.images] * 2, labels={"cat": [None, sample.labels["cat"]]})
    maps = llava.probe([both], vl.probes.WordMaps(), **QUIET)["word_maps"]
    scored = vl.score_masks(
        {"first": with_values(maps, np.eye(128)[27]), "second": with_values(maps, np.eye(128)[91])}, [both]
    )
    np.testing.assert_allclose(scored.data, [[0, 1, 1 / 128, 1 / 8]])


def test_masks_must_be_those_of_the_probed_photo(maps, sample):
    for data, message in [
        ([replace(sample, images=vl.testing.photo(80, 80, seed=1))], "The data lacks"),
        ([replace(sample, labels=None)], "has no labels"),
        ([replace(sample, labels={"dog": sample.labels["cat"]})], "No word with a map"),
        ([replace(sample, labels={"cat": np.ones((4, 4))})], "for each pixel"),
        ([sample, replace(sample, labels={})], "Give them ids"),
    ]:
        with pytest.raises(InputError, match=message):
            vl.score_masks(maps, data)


def test_deletion_equals_replacing_embeddings_in_plain_transformers(llava, maps, sample):
    scored = vl.score_deletion(
        llava, {"last": with_values(maps, np.arange(64.0))}, [sample], words="ox", share=1 / 16, **QUIET
    )
    inputs = llava.prepare_batch([replace(sample, answer="Big ox")]).inputs
    ids = inputs["input_ids"][0]
    image = (ids == llava.hf_model.config.image_token_id).nonzero()[:, 0]

    @torch.no_grad()
    def log_probability(deleted):
        embedded = llava.hf_model(**inputs, output_hidden_states=True).hidden_states[0]
        embedded[0, image[deleted]] = embedded[0, np.delete(image.numpy(), deleted)].mean(0)
        scores = llava.hf_model(inputs_embeds=embedded).logits[0, -3:-1].log_softmax(-1)
        return scores[range(2), ids[-2:]].sum().item()

    expected = [
        log_probability([]) - log_probability(deleted) for deleted in ([60, 61, 62, 63], [27, 28, 35, 36])
    ]
    assert min(map(abs, expected)) > 2e-4
    np.testing.assert_allclose(scored.data.sel(map=["last", "centre"])[0], expected, atol=2e-5)
    with pytest.raises(InputError, match="prompt that were probed"):
        vl.score_deletion(llava, maps, [replace(sample, prompt="Who?")])


@pytest.mark.parametrize(
    ("family", "site", "controls"),
    [
        ("idefics3", "vision_encoder.encoder_layers.1.hook_resid_post", 2),
        ("idefics", "blocks.0.hook_visual", 1),
    ],
)
def test_deletion_takes_the_towers_maps_of_tiles_and_those_of_latents(tiny, photos, family, site, controls):
    model = tiny(family)
    options = {"generate": {"max_new_tokens": 1, "sequence_bias": [[model.tokenizer.encode("x")[-1:], 99.0]]}}
    maps = model.probe(
        photos[0], vl.probes.WordMaps("gradient_activation", site), "What?", **options, **QUIET
    )
    scored = vl.score_deletion(model, maps, photos[0], "What?", **QUIET)
    assert scored.data.shape == (1, 1 + controls) and (abs(scored.data) > 0).all()


def test_the_auc_of_hallucinations(llava, photos):
    labels = [{"person": 1}, {"dog": 1, "cat": 1}, {"cat": 1}]
    samples = [
        vl.Sample(photo, answer="men dog cat man", labels=own)
        for photo, own in zip(photos, labels, strict=False)
    ]
    confidence = llava.probe(samples, vl.probes.WordConfidence(), **QUIET)["word_confidence"]
    values = np.array([[0.9, 0.2, 0.5, 0], [0.1, 0.5, 0.3, 1], [0.4, 0.1, 0.6, 1]])
    concepts = {"person": ["men", "man"], "dog": [], "cat": []}
    scored = vl.score_hallucinations(with_values(confidence, values), samples[::-1], concepts)
    there = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 1]], dtype=bool)
    assert scored.mentions["present"].tolist() == there.ravel().tolist()
    assert scored.auc == pytest.approx(
        mannwhitneyu(values[:, :3][there], values[:, :3][~there]).statistic / 20
    )
    assert scored.low < scored.auc < scored.high == 1
    with pytest.raises(InputError, match="things that are there and things that aren't"):
        vl.score_hallucinations(confidence.sel(sample=confidence["sample"].values[1:]), samples, ["cat"])
