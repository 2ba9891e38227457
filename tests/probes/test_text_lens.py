"""The logit lens at text positions."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import vlm_lens as vl
from vlm_lens.errors import InputError, SiteError, TransportError


def text_lens(model, data, *arguments, run=None, **options):
    return model.probe(data, vl.probes.TextLens(*arguments, **options), progress=False, **run or {})[
        "text_lens"
    ]


def plain_logits(model, batch):
    """[layer, position, vocab] from transformers' own hidden states, whose last has had the final norm."""
    hf = model.hf_model
    with torch.no_grad():
        output = hf(**batch.inputs, output_hidden_states=True)
        earlier = hf.get_output_embeddings()(hf.get_decoder().norm(torch.cat(output.hidden_states[1:-1])))
    return torch.cat([earlier, output.logits])


def test_the_last_layer_is_the_models_own_output(family, photos):
    batch = family.prepare(photos[0])
    with torch.no_grad():
        logits = family.hf_model(**batch.inputs).logits[0, ~batch.mask("image")[0]]
    result = text_lens(family, photos[0], top=1)
    np.testing.assert_allclose(result.data[0, -1, :, 0], logits.softmax(-1).amax(-1), rtol=1e-4)


def test_every_layer_equals_plain_transformers(tiny, photos):
    model = tiny("idefics3")
    sample = vl.Sample(photos[0], "What is it?", answer="a cat")
    batch = model.prepare([sample])
    index = (~batch.mask("image")[0]).nonzero()[:, 0]
    ids = batch.inputs["input_ids"][0]
    logits = plain_logits(model, batch)[:, index]
    probabilities = logits.softmax(-1)
    ranks = logits.argsort(descending=True).argsort()
    letters = model.tokenizer.convert_tokens_to_ids(["q", "Q"])
    result = text_lens(model, [sample], top=3, words=["q", 7])
    found = result.dataset.isel(sample=0)
    assert result["token_id"].dims == ("sample", "site", "position", "rank")
    np.testing.assert_array_equal(found["index"], index)
    np.testing.assert_array_equal(found["token_id"], logits.topk(3).indices)
    np.testing.assert_allclose(found["probability"], probabilities.topk(3).values, rtol=1e-4)
    np.testing.assert_allclose(
        found["chosen_probability"][..., 0], probabilities[..., letters].sum(-1), rtol=1e-4
    )
    np.testing.assert_array_equal(found["chosen_rank"][..., 0], ranks[..., letters].amin(-1))
    np.testing.assert_array_equal(found["chosen_rank"][..., 1], ranks[..., 7])
    np.testing.assert_array_equal(found["next_rank"][:, -2], ranks[:, -2, ids[-1]])
    np.testing.assert_allclose(found["next_probability"][:, -2], probabilities[:, -2, ids[-1]], rtol=1e-4)
    unknown = np.append(index.diff() > 1, True)  # before a photo, and at the end
    np.testing.assert_array_equal(found["next_probability"][0].isnull(), unknown)
    assert "".join(found["token"][found["role"] == "answer"].values).strip() == "a cat"


def test_a_reply_is_read_where_it_is_chosen(model, samples):
    run = {"generate": {"max_new_tokens": 4, "min_new_tokens": 4}, "batch_size": 2}
    result = text_lens(model, samples[:2], tokens=("last", "generated"), run=run)
    alone = text_lens(model, samples[1:2], tokens=("last", "generated"), run={**run, "batch_size": 1})
    np.testing.assert_allclose(result.data[1], alone.data[0], atol=1e-4)
    assert result["role"][0, 1:].values.tolist() == ["generated"] * 3
    np.testing.assert_array_equal(result["next_id"], result["token_id"][:, -1, :, 0])
    np.testing.assert_array_equal(result["next_id"][:, :-1], result["input_id"][:, 1:])


def test_remotely_with_groups_and_through_a_file(gemma, samples, tmp_path):
    remote = vl.wrap(gemma.hf_model, gemma.processor, remote="local")
    run = {"groupby": "task", "batch_size": 2, "out": tmp_path}
    text_lens(remote, samples, words="a", run=run)
    result = vl.load_results(tmp_path)["text_lens"]
    alone = text_lens(gemma, samples[:1], words="a")
    count = alone.data.sizes["position"]
    np.testing.assert_allclose(result.sel(sample="a").data[:, :count], alone.data[0], atol=1e-5)
    assert len(result.to_pandas().query("sample == 'a'")) == alone.data.size < result.data[0].size
    (ax, _) = result.plot(sample="a", ax=Figure().subplots(), positions=slice(-3, None)).axes
    assert [text.get_text() for text in ax.get_xticklabels()][-2] == alone["token"].values[0, -2]
    np.testing.assert_allclose(ax.images[0].get_array(), alone.data[0, :, -3:, 0], atol=1e-5)
    (ax,) = result.plot(sample="a", show="rank").axes
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), alone["chosen_rank"][0, :, -1, 0] + 1)
    assert len(result.sel(sample="b", layer=1, position=2, rank=0, chosen="a").plot().axes[0].texts) == 1


def test_a_published_lens_applies_to_text(gemma, photos, tmp_path):
    model = gemma
    d = model.cfg.d_model
    matrix = torch.randn(d, d)
    torch.save({"J": {0: matrix}, "n_prompts": 7, "source_layers": [0], "d_model": d}, tmp_path / "lens.pt")
    lens = vl.load_jacobian_lens(tmp_path / "lens.pt", model)
    result = text_lens(model, photos[0], transport=lens, tokens="last")
    site = "blocks.0.hook_resid_post"
    state = model.run_with_cache(model.prepare(photos[0]), site)[1][site][0, -1]
    assert result["token_id"].sel(site=site)[0, 0, 0] == model.head.unembed(matrix @ state).argmax()
    with pytest.raises(TransportError, match=r"no map for blocks\.1\."):
        text_lens(model, photos[0], "blocks.1.hook_resid_post", transport=lens)


def test_what_it_cannot_read(gemma, photos):
    for site, words in [("blocks.0.hook_visual", "probes.Lens"), ("blocks.0.attn.hook_z", "residual stream")]:
        with pytest.raises(SiteError, match=words):
            text_lens(gemma, photos[0], site)
    with pytest.raises(InputError, match="no token 1000000"):
        text_lens(gemma, photos[0], words=10**6)
    with pytest.warns(UserWarning, match="followed by its first"):
        result = text_lens(gemma, photos[0], words="zebra")
    with pytest.raises(InputError, match="positions 0 to"):
        result.plot(position=999)
