"""Every keyword of a call acts or is refused, and a batch travels without its model."""

import pickle

import numpy as np
import pytest
import torch

import vlm_lens as vl
from vlm_lens.errors import InputError, SiteError

PHOTO = vl.testing.photo()
SITE = "blocks.1.hook_visual"
HOOKS = [(SITE, lambda x, hook: x * -3)]
EDIT = vl.edit(SITE)(lambda x, ctx: x * -3)
LAST = vl.probe("blocks.3.hook_resid_post", "last")(lambda x, ctx: x[0])
CALLS = {
    "forward": lambda model, batch, **kw: model(batch, **kw),
    "run_with_hooks": lambda model, batch, **kw: model.run_with_hooks(batch, **kw),
    "run_with_cache": lambda model, batch, **kw: model.run_with_cache(batch, SITE, **kw)[1][SITE],
    "generate": lambda model, batch, **kw: model.generate(batch, 6, return_type="tokens", **kw),
    "probe": lambda model, batch, **kw: (
        model.probe(PHOTO, {"p": LAST}, progress=False, **kw)["p"].data.values
    ),
    "sweep": lambda model, batch, **kw: (
        model.sweep(PHOTO, EDIT, answer=[9], progress=False, **kw)["baseline"].values
    ),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=[False, "local"], ids=["here", "nnsight"])
def either(request, tiny):
    return vl.wrap(tiny("llava").hf_model, tiny("llava").processor, remote=request.param)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_hooks_and_edits_act_in_every_call(either, name):
    call, batch = CALLS[name], either.prepare(PHOTO)
    with either.edited(EDIT):
        expected = call(either, batch)
    np.testing.assert_allclose(call(either, batch, edits=[EDIT]), expected, atol=1e-5)
    if either.remote and name in ("probe", "sweep"):
        with pytest.raises(InputError, match="edits="):
            call(either, batch, fwd_hooks=HOOKS)
    else:
        np.testing.assert_allclose(call(either, batch, fwd_hooks=HOOKS), expected, atol=1e-5)
    assert not np.allclose(call(either, batch), expected, atol=1e-3)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("keyword", ["hooks", "prepend_bos", "labels"])
def test_other_keywords_are_refused(either, name, keyword):
    with pytest.raises((InputError, TypeError), match=keyword):
        CALLS[name](either, either.prepare(PHOTO), **{keyword: HOOKS})


@pytest.mark.parametrize(
    "setting", [{"temperature": 0.7}, {"max_length": 9}, {"output_scores": True}, {"max_tokens": 3}]
)
def test_a_generation_setting_that_would_do_nothing_is_refused(gemma, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        gemma.generate(gemma.prepare(PHOTO), **setting)
    with pytest.raises(InputError, match=next(iter(setting))):
        gemma.probe(PHOTO, vl.probes.AttentionMass(), generate=setting)


@pytest.mark.parametrize(("answer", "role"), [("A cat.", "answer"), (None, "prompt")])
def test_the_loss_is_transformers_own_on_the_answer_or_else_the_text(either, answer, role):
    batch = either.prepare_batch([vl.Sample(PHOTO, "Who?"), vl.Sample(PHOTO, "Who is that?")], answer=answer)
    labels = batch.inputs["input_ids"].masked_fill(~batch.mask(role), -100)
    theirs = either.hf_model(**batch.inputs, labels=labels)
    logits, loss = either(batch, return_type="both")
    torch.testing.assert_close((logits, loss), (theirs.logits, theirs.loss))
    each = either.run_with_cache(batch, SITE, return_type="loss", loss_per_token=True)[0]
    assert torch.equal(each != 0, batch.mask(role)[:, 1:])
    assert either(batch, return_type=None) is None


def test_the_cache_differentiates_the_loss_that_it_returns(gemma):
    batch = gemma.prepare(PHOTO, answer="abcd")
    score = gemma.run_with_cache(batch, SITE, incl_bwd=True)[1][f"{SITE}_grad"]
    loss = gemma.run_with_cache(batch, SITE, incl_bwd=True, return_type="loss")[1][f"{SITE}_grad"]
    torch.testing.assert_close(loss, -score / 4)


def test_stop_at_layer_gives_what_that_block_would_get(family):
    batch, count = family.prepare(PHOTO), family.cfg.n_layers
    edit = vl.edits.ablate(family, method="zero")
    _, whole = family.run_with_cache(batch, "blocks.*", edits=edit)
    for layer in 0, 1, -1:
        expected = whole[family.sites.select(f"blocks.{layer % count}.hook_*resid_pre")[0].name]
        assert torch.equal(family(batch, stop_at_layer=layer, edits=edit), expected)
    assert torch.equal(
        family(batch, stop_at_layer=count, edits=edit), whole[f"blocks.{count - 1}.hook_resid_post"]
    )
    _, early = family.run_with_cache(batch, stop_at_layer=1)
    assert {name.split(".")[1] for name in early if name.startswith("blocks")} == {"0"}


def test_stop_at_layer_runs_no_later_block(either):
    batch = either.prepare(PHOTO)
    _, whole = either.run_with_cache(batch, "blocks.*.hook_resid_pre", fwd_hooks=HOOKS)
    stream, cache = either.run_with_cache(batch, "blocks.*.hook_resid_post", stop_at_layer=2, fwd_hooks=HOOKS)
    torch.testing.assert_close(stream, whole["blocks.2.hook_resid_pre"])
    assert list(cache) == ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
    torch.testing.assert_close(either.unembed(either.ln_final(either(batch, stop_at_layer=4))), either(batch))
    with pytest.raises(SiteError, match="after stop_at_layer"):
        either(batch, stop_at_layer=1, fwd_hooks=HOOKS)
    with pytest.raises(InputError, match="from -4 to 4"):
        either(batch, stop_at_layer=5)


def test_an_unpickled_batch_serves_hooks_that_unembed(gemma):
    batch = gemma.prepare(PHOTO)
    gemma.run_with_cache(batch)
    pickled = pickle.dumps(batch)
    assert b"Gemma3RMSNorm" not in pickled and b"Parameter" not in pickled
    batch = pickle.loads(pickled)
    hooks = vl.probe("blocks.3.hook_resid_post", "last")(lambda x, ctx: ctx.unembed(x[0])).as_hooks(batch)
    logits = gemma(batch, fwd_hooks=hooks)
    np.testing.assert_allclose(hooks.result().data[0], logits[0, -1], atol=1e-5)


def test_a_data_loaders_workers_make_batches(gemma, samples):
    assert b"Parameter" not in pickle.dumps(gemma.adapter.prepare_batch)
    loader = torch.utils.data.DataLoader(
        samples[:2], 2, num_workers=1, collate_fn=gemma.adapter.prepare_batch
    )
    (batch,) = loader
    assert torch.equal(gemma(batch), gemma(gemma.prepare_batch(samples[:2])))
