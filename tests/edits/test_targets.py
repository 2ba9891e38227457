"""Edits of heads and text positions, and steering, against plain hooks."""

import copy

import pytest
import torch
from torch.testing import assert_close

import vlm_lens as vl
from vlm_lens import edits
from vlm_lens.errors import InputError, SiteError

A, B, C = (vl.testing.photo(64, 48, seed=seed) for seed in range(3))
QUESTION = "Is it a cat?"
Z, STREAM = "blocks.1.attn.hook_z", "blocks.1.hook_resid_post"
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def cached(model, photo, site, prompt=QUESTION):
    return model.run_with_cache(model.prepare(photo, prompt), site)[1][site][0]


def assert_sets(model, edit, site, index, value, batch=None):
    """The edit gives the logits of a hook that puts `value` at `x[0][index]`."""

    def put(x, hook):
        x = x.clone()
        x[0][index] = value(x[0][index]) if callable(value) else value
        return x

    batch = batch or model.prepare(A, QUESTION)
    with torch.no_grad():
        expected = model(batch, fwd_hooks=[(site, put)])
        assert (expected - model(batch)).abs().max() > 1e-4
        assert_close(model(batch, edits=edit), expected, **CLOSE)


@pytest.mark.parametrize("name", ["gemma3", "lw-gc"])
def test_heads_are_ablated_and_patched_at_every_token(tiny, name):
    model = tiny(name)
    every = slice(None)
    assert_sets(model, edits.ablate(model, heads={1: [0, 2]}, method="zero"), Z, (every, [0, 2]), 0)
    mean = torch.cat([cached(model, photo, Z) for photo in (B, C)]).mean(0)
    edit = edits.ablate(model, sites=Z, heads=1, source=[B, C], prompt=QUESTION)
    assert_sets(model, edit, Z, (every, 1), mean[1])
    patched = edits.patch(model, B, sites=Z, heads=[1], prompt=QUESTION)
    assert_sets(model, patched, Z, (every, 1), cached(model, B, Z)[:, 1])
    answered = model.prepare(A, QUESTION, answer="No")
    assert_sets(model, patched, Z, (slice(-2), 1), cached(model, B, Z)[:, 1], answered)


def test_positions_count_in_the_samples_own_prompt(tiny):
    model = tiny("idefics3")
    longer = "Is it, on the whole, a dog?"
    edit = edits.patch(model, B, sites=STREAM, positions=[-3, -1], prompt=longer)
    source = cached(model, B, STREAM, longer)[[-3, -1]]
    assert_sets(model, edit, STREAM, [-3, -1], source)
    assert_sets(model, edit, STREAM, [-5, -3], source, model.prepare(A, QUESTION, answer="No"))
    zero = edits.ablate(model, sites=STREAM, positions=[1, -2], method="zero")
    assert_sets(model, zero, STREAM, [1, -2], 0)
    padded = model.prepare_batch([vl.Sample(A, QUESTION), vl.Sample(B, longer)])
    with torch.no_grad():
        alone = model(model.prepare(A, QUESTION), edits=zero)[0, -1]
        assert_close(model(padded, edits=zero)[0, -1], alone, **CLOSE)
    assert isinstance(model.generate(padded, 2, edits=zero), list)


def test_text_takes_its_mean_from_the_same_kind_of_token(gemma):
    mean = (cached(gemma, B, STREAM)[-1] + cached(gemma, C, STREAM)[-1]) / 2
    for choice in ({"tokens": "last"}, {"positions": -1}):
        edit = edits.ablate(gemma, sites=STREAM, source=[B, C], prompt=QUESTION, **choice)
        assert_sets(gemma, edit, STREAM, -1, mean)
    grey = cached(gemma, vl.testing.photo(224, 224).point(lambda level: 128), STREAM)[-1]
    assert_sets(gemma, edits.ablate(gemma, sites=STREAM, tokens="last", prompt=QUESTION), STREAM, -1, grey)


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steering_adds_the_difference_of_means(gemma, remote):
    model = vl.wrap(copy.deepcopy(gemma.hf_model), gemma.processor, remote="local") if remote else gemma
    last = [cached(gemma, photo, STREAM)[-1] for photo in (A, B, C)]
    edit = edits.steer(model, [B, C], A, sites=STREAM, tokens="last", prompt=QUESTION, strength=2)
    batch = gemma.prepare(A, QUESTION)
    steered = model.run_with_cache(batch, STREAM, edits=edit)[1][STREAM][0]
    assert_close(steered[-1], last[1] + last[2] - last[0], **CLOSE)
    assert_close(steered[:-1], cached(gemma, A, STREAM)[:-1], **CLOSE)


def test_steering_moves_the_mean_visual_token_to_the_other_photos(model):
    site = model.sites.visual_inputs[0]
    edit = edits.steer(model, edits.record(model, B, progress=False), A)
    with model.edited(edit):
        moved = edits.record(model, A, progress=False).mean[site]
    assert_close(moved, edits.record(model, B, progress=False).mean[site], **CLOSE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: edits.ablate(m, sites=STREAM, heads=0), "has no heads"),
        (lambda m: edits.ablate(m, heads={99: 0}), "layer 99"),
        (lambda m: edits.ablate(m, heads=[(1, 2)]), "whole number"),
        (lambda m: edits.ablate(m, heads=99, method="zero"), "no head 99"),
        (lambda m: edits.ablate(m, tokens="last"), "name the sites"),
        (lambda m: edits.ablate(m, sites="hook_embed"), "only text"),
        (lambda m: edits.ablate(m, sites=STREAM, positions=1), "source="),
        (lambda m: edits.ablate(m, sites=STREAM, positions=999, method="zero"), "no position 999"),
        (lambda m: edits.ablate(m, sites=STREAM, positions=1, tokens="last"), "Leave out"),
        (lambda m: edits.ablate(m, sites="blocks.1.hook_visual", positions=1), "not positions"),
        (lambda m: edits.ablate(m, None, Z, heads=0, source=edits.record(m, B, Z)), "another kind"),
        (lambda m: edits.patch(m, B, sites=Z, heads=0), "prompt="),
        (lambda m: edits.patch(m, B, sites=Z, heads=0, prompt="Other?"), "line up"),
        (lambda m: edits.steer(m, A, A), "same mean"),
    ],
)
def test_a_target_that_cannot_work_says_so(gemma, make, message):
    with pytest.raises((InputError, SiteError), match=message):
        gemma(gemma.prepare(A, QUESTION), edits=make(gemma))


@pytest.mark.parametrize(("tokens", "rows"), [("all", slice(-2)), ("last", -3)])
def test_the_assistants_turns_in_a_prompt_are_patched_and_a_forced_answer_is_not(gemma, tokens, rows):
    turns = [("user", "<image>Hi"), ("assistant", "Hello"), ("user", "What?"), ("assistant", "It is:")]
    chat = [{"role": role, "content": content} for role, content in turns]
    answered = gemma.prepare(A, chat, answer=gemma.tokenizer.convert_tokens_to_ids(["o", "x"]))
    source = cached(gemma, B, STREAM, chat)
    edit = edits.patch(gemma, B, sites=STREAM, prompt=chat, tokens=tokens)
    assert_sets(gemma, edit, STREAM, rows, source if tokens == "all" else source[-1], answered)
