"""Replies under edits: over the key cache where the server allows it, and the same either way."""

import pytest
import torch
from remote_cases import EDITS, assert_same, lopsided, summary

import vlm_lens as vl
from vlm_lens.remote import client
from vlm_lens.remote.on_server.walk import can_use_cache
from vlm_lens.remote.route import make_route

REPLY = {"max_new_tokens": 4, "min_new_tokens": 4}
QUIET = {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def lengths(monkeypatch):
    """How many positions each forward pass on the server gives its first layer."""
    seen = []

    def run_there(traced, blob, run=client.run_here):
        first = next(m for m in traced._module.modules() if type(m).__name__.endswith("DecoderLayer"))
        with first.mlp.register_forward_hook(lambda module, given, output: seen.append(output.shape[1])):
            return run(traced, blob)

    monkeypatch.setattr(client, "run_here", run_there)
    return seen


def served(model):
    return vl.wrap(model.hf_model, model.processor, remote="local")


def test_each_new_token_costs_one_position(gemma, samples, lengths):
    probes = {
        "mass": vl.probes.AttentionMass(),
        "keys": vl.probe("blocks.*.attn.hook_rot_k", "generated")(summary),
    }
    options = {"edits": EDITS, "generate": REPLY, "batch_size": 2, **QUIET}
    assert_same(*(model.probe(samples[:2], probes, **options) for model in (gemma, served(gemma))))
    assert sum(length > 1 for length in lengths) == 1 and len(lengths) >= 4


def test_a_reply_that_ends_early_is_the_local_one(gemma, samples):
    batch = gemma.prepare_batch(samples[:2])
    options = {"edits": EDITS[:3], "return_type": "tokens"}
    new = gemma.generate(batch, 6, **options)[:, batch.shape[1] :]
    options["eos_token_id"] = [int(new[0, 1]), int(new[1, 3])]
    here, there = (model.generate(batch, 6, **options) for model in (gemma, served(gemma)))
    assert here.shape[1] < batch.shape[1] + 6 and torch.equal(here, there)


def test_a_sampled_reply_uses_the_cache_and_leaves_the_servers_generator_alone(gemma, samples, lengths):
    ids = vl.probe("blocks.0.hook_resid_pre", "generated", reduce="none")(lambda x, ctx: ctx.token_ids)
    before = torch.get_rng_state()
    served(gemma).probe(samples[:1], ids, generate={**REPLY, "do_sample": True}, **QUIET)
    assert sum(length > 1 for length in lengths) == 1 and torch.equal(before, torch.get_rng_state())


def test_a_sandbox_keeps_the_cache_unless_a_site_would_copy_it(gemma):
    def allows(name):
        route = make_route(gemma.hf_model, gemma.adapter, [gemma.sites[name]], {name})
        assert can_use_cache(route, sandboxed=False)
        return can_use_cache(route, sandboxed=True)

    assert all(map(allows, ["blocks.1.hook_visual", "blocks.1.hook_resid_mid", "blocks.1.attn.hook_z"]))
    assert allows("vision_encoder.encoder_layers.0.attn.hook_pattern")
    assert not any(map(allows, ["blocks.1.hook_resid_pre", "blocks.1.attn.hook_pattern"]))


@pytest.mark.slow
def test_every_family_follows_edits_through_a_reply(family, samples):
    words = vl.edit(["blocks.*.hook_*resid_mid", "blocks.*.hook_*attn_out"], ("text", "generated"))
    edits = [words(lopsided), vl.edit("blocks.*.hook_visual")(lopsided)]
    final = vl.probe("blocks.3.hook_resid_post", "generated", reduce="none")(lambda x, ctx: x)
    options = {"edits": edits, "generate": REPLY, **QUIET}
    assert_same(*(model.probe(samples[:1], final, **options) for model in (family, served(family))))
