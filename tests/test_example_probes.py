"""The top-level probes/ folder, against known answers and plain transformers."""

import numpy as np
import pytest
import scipy.stats
import torch
from example_cases import EXAMPLES, QUIET, labelled

import vlm_lens as vl
from vlm_lens.errors import InputError

SITE = "blocks.1.hook_visual"


def measured_on(model, probe, tokens):
    """What a probe makes of these 16 tokens, put in the place of tiny Gemma's grid of 4 by 4."""
    plant = vl.edit(SITE)(lambda x, ctx: tokens.float())
    return model.probe(labelled(), {"it": probe}, edits=[plant], **QUIET)["it"].sel(site=SITE)


def eager(family):
    hf_model, processor = vl.testing.tiny(family)
    hf_model.set_attn_implementation("eager")
    return vl.wrap(hf_model, processor)


def test_sink_tokens_finds_planted_ones(gemma):
    norms = torch.tensor([2.0] * 13 + [9, 12, 40])
    found = measured_on(gemma, EXAMPLES["sink_tokens"](SITE), torch.eye(16, 32) * norms[:, None])
    assert (found["count"], found["largest"]) == (2, 20)
    assert found["energy"] == pytest.approx((144 + 1600) / (52 + 81 + 144 + 1600))


@pytest.mark.parametrize("directions", [1, 4, 8])
def test_effective_rank_counts_equal_directions_whatever_the_mean(gemma, directions):
    axes = torch.eye(directions, 32).repeat(8 // directions, 1)
    found = measured_on(gemma, EXAMPLES["effective_rank"](SITE), torch.cat([axes, -axes]) + 1000)
    assert found.data == pytest.approx(directions)


def test_effective_rank_agrees_with_scipy_and_skips_tokens_that_are_alike(gemma):
    tokens = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -3, 32)
    spread = np.linalg.eigvalsh(np.cov(tokens.numpy().T))[-15:] ** 0.5
    probe = EXAMPLES["effective_rank"](SITE)
    assert measured_on(gemma, probe, tokens).data == pytest.approx(np.exp(scipy.stats.entropy(spread)))
    with pytest.warns(UserWarning, match="NaN"):
        assert measured_on(gemma, probe, torch.ones(16, 32)).count == 0


ROW, COLUMN = torch.arange(16) // 4, torch.arange(16) % 4


# Of the 24 edges, a chequerboard changes across all, stripes across 12, and two halves across 4.
@pytest.mark.parametrize(("pattern", "expected"), [(ROW + COLUMN, -1), (ROW, 0), (COLUMN // 2, 16 / 24)])
def test_neighbour_similarity_of_patterns(gemma, pattern, expected):
    tokens = 7 + (pattern % 2)[:, None] * torch.arange(32)
    found = measured_on(gemma, EXAMPLES["neighbour_similarity"](SITE), tokens)
    assert found.data == pytest.approx(expected, abs=1e-6)


def test_a_sink_token_does_not_make_noise_look_smooth(gemma):
    tokens = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
    tokens[5] *= 100
    assert abs(measured_on(gemma, EXAMPLES["neighbour_similarity"](SITE), tokens).data) < 0.15


def test_object_heads_agrees_with_the_models_own_attention():
    model, sample = eager("gemma3"), labelled(prompt="Hi")
    batch = model.prepare(sample)
    with torch.no_grad():
        weights = torch.stack(model.hf_model(**batch.inputs, output_attentions=True).attentions)[:, 0, :, -1]
    on_photo = weights[1::2, :, batch.inputs["input_ids"][0] == model.hf_model.config.image_token_index]
    mass = on_photo[..., :2].sum(-1)  # the first two of the top row, in the layers without a sliding window
    probe = EXAMPLES["object_heads"]("thing", "blocks.[13].attn.hook_pattern")
    found = model.probe(sample, probe, **QUIET)["heads"]
    np.testing.assert_allclose(found["mass"], mass, rtol=1e-4)
    np.testing.assert_allclose(found["focus"], mass / on_photo.sum(-1) / (2 / 16), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("family", ["idefics3", "mllama", "lw-at", "hybrid"])
def test_object_heads_is_at_chance_for_the_whole_photo_in_every_paradigm(tiny, family):
    sample = labelled()
    sample.labels["thing"][:] = True
    focus = tiny(family).probe(sample, EXAMPLES["object_heads"]("thing"), **QUIET)["heads"]["focus"]
    seeing = focus.dropna("site")
    assert seeing.sizes["site"] == (2 if family == "mllama" else 4)
    np.testing.assert_allclose(seeing, 1, rtol=1e-5)


def test_object_heads_refuses_a_mask_of_another_size(gemma):
    sample = vl.Sample(vl.testing.photo(40, 64), labels=labelled().labels)
    with pytest.raises(InputError, match="height, width"):
        gemma.probe(sample, EXAMPLES["object_heads"]("thing"), **QUIET)


def test_answer_depth_agrees_with_the_models_own_hidden_states(tiny):
    model, samples, layers = tiny("idefics3"), [labelled(seed, "Why?" * seed + "Eh") for seed in range(3)], []
    hf_model = model.hf_model
    for sample in samples:
        with torch.no_grad():
            output = hf_model(**model.prepare(sample).inputs, output_hidden_states=True)
            inner = hf_model.model.text_model.norm(torch.stack(output.hidden_states[1:-1])[:, 0, -1])
            layers.append(torch.cat([hf_model.lm_head(inner), output.logits[:, -1]]).softmax(-1))
    probability = torch.stack([p[:, p[-1].argmax()] for p in layers]).mean(0)
    agreement = torch.stack([p.argmax(-1) == p[-1].argmax() for p in layers]).float().mean(0)
    found = model.probe(samples, {"depth": EXAMPLES["answer_depth"]()}, **QUIET)["depth"]
    np.testing.assert_allclose(found["probability"], probability, rtol=1e-4)
    np.testing.assert_allclose(found["agreement"], agreement, rtol=1e-6)
    assert agreement[0] < agreement[-1] == 1
