"""A reducer that reads whole batches is given just what one that reads samples is."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import vlm_lens as vl
from vlm_lens.errors import InputError, NonFiniteError, SiteError
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Keep(vl.Reducer):
    def __init__(self, sites, tokens, **flags):
        vars(self).update(sites=sites, tokens=tokens, **flags)

    def read(self, x, ctx):
        return ctx.grad if self.needs_grad else x

    def update(self, state, readings, ctx):
        return {**(state or {}), ctx.sample_id: readings}

    def merge(self, a, b):
        return a | b


class KeepBatch(Keep):
    def read_batch(self, x, batch):
        assert batch.valid.sum(1).tolist() == batch.counts == [len(ctx.index) for ctx in batch.contexts]
        assert not x[~batch.valid].any()
        return batch.grad if self.needs_grad else x


def assert_same_but_for_zeros(padded, own):
    if isinstance(own, dict | list):
        assert len(padded) == len(own)
        for key in own if isinstance(own, dict) else range(len(own)):
            assert_same_but_for_zeros(padded[key], own[key])
        return
    expected = torch.zeros_like(padded)
    expected[tuple(map(slice, own.shape))] = own
    assert_close(padded, expected)


def compare(model, samples, cases, **options):
    reducers = {
        f"{kind.__name__} {number}": kind(sites, tokens, **flags)
        for number, (sites, tokens, flags) in enumerate(cases)
        for kind in (Keep, KeepBatch)
    }
    states = reduce(model, samples, reducers, Options(batch_size=4, progress=False, **options)).states
    for number in range(len(cases)):
        assert_same_but_for_zeros(states[f"KeepBatch {number}"], states[f"Keep {number}"])
    return states


def test_every_kind_of_site(model, samples):
    cases = [
        (["blocks.1.hook_resid_post", "blocks.*.attn.hook_pattern", "blocks.0.attn.hook_z"], "text", {}),
        (["vision_encoder.encoder_layers.0.*", "blocks.*.hook_visual"], "image", {}),
    ]
    compare(model, samples, cases, groupby="task")


def test_gradients(gemma, samples):
    compare(gemma, samples, [("blocks.*.hook_resid_post", "text", {"needs_grad": True})])


def test_replies_that_end_at_different_steps(model, samples):
    reply = model.generate(model.prepare_batch(samples[:1]), max_new_tokens=3, return_type="tokens")
    sites = ["blocks.1.hook_resid_post", "blocks.*.attn.hook_pattern"]
    cases = [
        (sites, ("text", "generated"), {}),
        (sites, "last", {"needs_generation": True, "each_step": True}),
        (sites[0], "text", {"needs_generation": True, "each_step": True}),  # at the first step only
    ]
    generate = {"max_new_tokens": 6, "eos_token_id": int(reply[0, -2])}
    states = compare(model, samples, cases, generate=generate)
    assert len(states["Keep 1"][None]["a"]["blocks.1.hook_resid_post"]) <= 2


def test_sites_whose_steps_do_not_line_up_are_refused(gemma, samples):
    sites = {"blocks.0.hook_resid_post": "generated", "blocks.1.hook_resid_post": "last"}
    probe = {"keep": KeepBatch(sites, "all", each_step=True)}
    with pytest.raises(InputError, match="steps don't line up"):
        gemma.probe(samples[:1], probe, generate={"min_new_tokens": 2, "max_new_tokens": 2})


def test_a_sample_without_the_tokens_is_named(gemma, photos):
    data = [vl.Sample(photos[0], "What?"), vl.Sample([], "And without a photo?", id="bare")]
    with pytest.raises(SiteError, match=r"no image tokens .* in bare"):
        gemma.probe(data, {"keep": KeepBatch("blocks.1.hook_resid_post", "image")}, batch_size=2)


def test_a_reading_that_cannot_be_split_is_refused(gemma, samples):
    class Total(KeepBatch):
        def read_batch(self, x, batch):
            return x.sum()

    with pytest.raises(InputError, match="first axis is the batch"):
        gemma.probe(samples, {"total": Total("blocks.0.hook_resid_post", "text")}, batch_size=2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_first_site_and_sample_with_a_bad_value_are_named(gemma, samples, value):
    class Fragile(Keep):
        def read(self, x, ctx):
            return int(x.sum())  # which NaN and infinity would make a ValueError or OverflowError

    def spoil(x, hook):
        x[1, -1, 0] = value

    for kind in (Fragile, KeepBatch):
        probe = {"keep": kind("blocks.*.hook_resid_post", "all")}
        with pytest.raises(NonFiniteError, match=r"blocks\.2\.hook_resid_post for b holds"):
            gemma.probe(samples, probe, batch_size=4, fwd_hooks=[("blocks.2.hook_resid_post", spoil)])


@pytest.mark.slow
def test_the_built_in_probes_seldom_stall_the_device():
    """A stall at each of 4 layers for each of 8 samples would be 32."""
    measure = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "launches.py"))["measure"]
    assert all(0 < stalls < 16 for _, stalls in measure(layers=4).values())
