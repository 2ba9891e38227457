"""A few checks on SmolVLM's real weights, processor and chat template."""

import numpy as np
import pytest
import torch

import vlm_lens as vl

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def cat():
    return vl.data.example_photos()[0].images


def test_hooked_logits_and_the_last_lens_are_the_models_own(smolvlm, cat):
    batch = smolvlm.prepare(cat, "What animal is this?", answer="A cat.")
    logits, cache = smolvlm.run_with_cache(batch)
    with torch.no_grad():
        assert torch.equal(logits, smolvlm.hf_model(**batch.inputs).logits)
        assert torch.equal(logits, smolvlm.head.unembed(cache["blocks.29.hook_resid_post"]))
    said = {role: smolvlm.tokenizer.decode(batch.inputs["input_ids"][batch.mask(role)]) for role in vl.ROLES}
    assert (said["prompt"], said["answer"], said["image"]) == (
        "What animal is this?",
        " A cat.",
        "<image>" * 64,
    )
    assert batch.boxes("blocks.12.hook_resid_post")[0][-1].tolist() == [451 * 7 / 8, 300 * 7 / 8, 451, 300]


def test_attention_mass_equals_eager_attention_and_the_reply_is_right(smolvlm, cat):
    prompt, settings = "What animal is this?", {"max_new_tokens": 6}
    mass = smolvlm.probe(cat, vl.probes.AttentionMass(), prompt, generate=settings)["attention_mass"]
    batch = smolvlm.prepare(cat, prompt)
    smolvlm.hf_model.set_attn_implementation({"text_config": "eager"})
    try:
        options = {"output_attentions": True, "return_dict_in_generate": True, "do_sample": False}
        output = smolvlm.hf_model.generate(**batch.inputs, **settings, **options)
    finally:
        smolvlm.hf_model.set_attn_implementation("sdpa")
    image = batch.mask("image")[0].nonzero()[:, 0]
    expected = [
        [layer[0, :, -1, image].sum(-1).mean().item() for layer in step] for step in output.attentions
    ]
    np.testing.assert_allclose(mass["by_step"].sel(segment="image").T, expected, atol=1e-4)
    assert "cat" in smolvlm.tokenizer.decode(output.sequences[0, batch.roles.shape[1] :]).lower()
