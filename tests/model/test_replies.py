"""Results keep the replies that they followed, number steps alike, and may hold text."""

import numpy as np
import pytest

import vlm_lens as vl
from vlm_lens.adapters.vocabulary import token_text
from vlm_lens.errors import InputError

SITE = "blocks.1.hook_resid_post"
PATTERN = "blocks.1.attn.hook_pattern"
REPLY = {"max_new_tokens": 4, "no_repeat_ngram_size": 1}


def run(model, data, probes, **options):
    return model.probe(data, probes, progress=False, **options)


def on_image(x, ctx):
    return x[..., ctx.key_roles == vl.ROLES.index("image")].sum(-1).mean(-1)


def test_a_step_is_the_same_position_in_every_result_and_has_its_tokens(gemma, samples, tmp_path):
    probes = {
        "mass": vl.probes.AttentionMass(PATTERN, reduce="none"),
        "own": vl.probe(PATTERN, "generated", reduce="none", dims="step")(on_image),
        "ids": vl.probe(SITE, ("last", "generated"), reduce="none")(lambda x, ctx: ctx.token_ids),
        "width": vl.probe(SITE, "generated", reduce="none")(lambda x, ctx: x.mean(0)),
        "heads": vl.probe(PATTERN, ("last", "generated"), dims="head")(lambda x, ctx: x.amax((0, 2))),
        "mean": vl.probes.AttentionMass(PATTERN),
    }
    batch = gemma.prepare_batch(samples[:2])
    ids = gemma.generate(batch, **REPLY, return_type="tokens")[:, batch.shape[1] - 1 :]
    # The first reply ends early.
    settings = {**REPLY, "eos_token_id": next(n for n in ids[0, 2:4].tolist() if n not in ids[1])}
    run(gemma, samples[:2], probes, generate=settings, batch_size=2, groupby="task", out=tmp_path / "run")
    results = vl.load_results(tmp_path / "run")
    replies = dict(zip("ab", gemma.generate(batch, **settings), strict=True))
    assert all(result.meta["replies"] == replies for result in results.values())
    assert (
        results["width"]["reply"].sel(sample="b") == replies["b"] and "step" not in results["width"].dataset
    )
    mass = results["mass"]["by_step"].sel(segment="image")
    own = results["own"].data
    assert own["step"].values.tolist() == [1, 2, 3] and mass["step"].values.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(own, mass.sel(step=own["step"]), atol=1e-6)
    for labelled in (mass, results["ids"].data):
        assert list(labelled["token_read"].sel(sample="b").values) == token_text(gemma.tokenizer, ids[1, :-1])
        assert list(labelled["token_chosen"].sel(sample="b").values) == token_text(
            gemma.tokenizer, ids[1, 1:]
        )
        assert labelled["token_chosen"].sel(sample="a")[-1] == ""
    assert results["ids"].data.sel(sample="b")[0].values.tolist() == ids[1, :-1].tolist()
    assert "token_chosen" not in results["mean"].dataset
    assert results["heads"].data.sizes["head"] == 4 and "step" not in results["heads"].dataset


def test_a_mean_over_one_reply_has_its_tokens_and_a_run_without_replies_has_none(gemma, photos):
    result = run(gemma, photos[0], vl.probes.AttentionMass(), generate=REPLY)["attention_mass"]
    ids = gemma.generate(gemma.prepare(photos[0]), **REPLY, return_type="tokens")[0, -4:]
    assert result["token_chosen"].values.tolist() == token_text(gemma.tokenizer, ids)
    assert "replies" not in run(gemma, photos[0], vl.probes.Fourier())["fourier"].meta


def test_probes_return_text(gemma, samples, tmp_path):
    @vl.probe("blocks.[12].hook_resid_post", "prompt", reduce="none")
    def read(x, ctx):
        letters = [gemma.tokenizer.decode(n) for n in ctx.token_ids]
        return {"name": f"={ctx.layer}", "letters": np.array(letters), "count": len(x)}

    best = vl.probe(SITE, "last", reduce="none")(lambda x, ctx: f"{ctx.sample_id}猫")
    results = run(gemma, samples[:2], {"read": read, "best": best}, batch_size=2, out=tmp_path / "run")
    for found in (results, vl.load_results(tmp_path / "run")):
        assert found["best"].data.values.tolist() == [["a猫"], ["b猫"]]
        assert found["read"]["name"].values.tolist() == [["=1", "=2"]] * 2
        assert (
            "".join(found["read"].to_pandas("letters").query("sample == 'a'")["letters"])
            == samples[0].prompt * 2
        )
        assert found["read"]["count"][0, 0] == len(samples[0].prompt)


@pytest.mark.parametrize(
    ("function", "reduce", "message"),
    [
        (lambda x, ctx: "cat", "mean", "Text has no mean"),
        (lambda x, ctx: ["cat", 0.5], "none", "mixes text and numbers"),
        (lambda x, ctx: "cat" if ctx.layer else 1, "none", "always numbers or always text"),
        (lambda x, ctx: "cat" if ctx.sample_id == "a" else 1, "none", "text for some samples"),
        (lambda x, ctx: "cat" if ctx.layer else ["cat"], "none", "Keep to one shape"),
    ],
)
def test_text_that_makes_no_array_is_refused(gemma, samples, function, reduce, message):
    with pytest.raises(InputError, match=message):
        run(gemma, samples[:2], vl.probe("blocks.[01].hook_resid_post", reduce=reduce)(function))
