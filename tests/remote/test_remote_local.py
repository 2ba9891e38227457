"""The nnsight runner against the local one, with every job serialised and rebuilt in this process."""

from functools import cache

import pytest
import torch
from remote_cases import EDITS, assert_same, every_probe, every_site, summary

import vlm_lens as vl
from vlm_lens.errors import InputError, NonFiniteError, RemoteError, SiteError

QUIET = {"progress": False}
REPLY = {"max_new_tokens": 4, "min_new_tokens": 4}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@cache
def pair(family):
    hf_model, processor = vl.testing.tiny(family)
    return vl.wrap(hf_model, processor), vl.wrap(hf_model, processor, remote="local")


def both(family, data, probes, **options):
    return [model.probe(data, probes, **QUIET, **options) for model in pair(family)]


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "mllama"])
def test_every_site_reads_alike_through_a_reply(family, samples):
    probes = every_site(pair(family)[0])
    assert_same(*both(family, samples[:2], probes, batch_size=2, generate=REPLY))


def test_built_in_probes_agree_over_several_jobs(samples):
    local, _ = pair("gemma3")
    remote = vl.wrap(local.hf_model, local.processor, remote=vl.Remote("local", job_seconds=0))
    options = {"generate": REPLY, "groupby": "task", "batch_size": 2, **QUIET}
    assert_same(*(model.probe(samples, every_probe(), **options) for model in (local, remote)))
    assert remote.runner.client.jobs == 2


@pytest.mark.parametrize("family", ["gemma3", "mllama"])
@pytest.mark.parametrize("generate", [None, REPLY])
def test_edits_at_every_kind_of_site_agree(family, generate, samples):
    model = pair(family)[0]
    tokens = ("all", "generated") if generate else "all"
    final = vl.probe("blocks.3.hook_resid_post", tokens, reduce="none")(lambda x, ctx: x)
    edited = both(family, samples[:2], final, edits=EDITS, generate=generate, batch_size=2)
    assert_same(*edited)
    with pytest.raises(AssertionError):
        assert_same(edited[0], model.probe(samples[:2], final, generate=generate, **QUIET))


def test_a_sampled_reply_is_the_local_one(samples):
    ids = vl.probe("blocks.0.hook_resid_pre", "generated", reduce="none")(lambda x, ctx: ctx.token_ids)
    assert_same(*both("gemma3", samples[:1], ids, generate={**REPLY, "do_sample": True, "seed": 3}))


def test_a_stepwise_reply_knows_its_first_and_last_tokens(photos):
    def reply(model, **settings):
        hooks = [("blocks.0.hook_visual", lambda x, hook: x * 1)]
        return model.generate(model.prepare(photos[0]), 4, fwd_hooks=hooks, return_type="tokens", **settings)

    local, remote = pair("gemma3")
    settings = {"begin_suppress_tokens": reply(local)[0, -3:-1].tolist(), "forced_eos_token_id": 1}
    assert torch.equal(reply(local, **settings), reply(remote, **settings))
    with pytest.raises(InputError, match="max_time"):
        reply(remote, max_time=9.0)


def test_padded_prompts_without_photos_agree():
    texts = [vl.Sample(None, "Hello"), vl.Sample(None, "A longer greeting")]
    probe = vl.probe(["blocks.1.attn.hook_rot_q", "blocks.1.hook_resid_post"], ("all", "generated"))(summary)
    assert_same(*both("gemma3", texts, probe, batch_size=2, generate=REPLY))


def test_gradients_agree(samples):
    sites = ["vision_projector.hook_out", "blocks.1.hook_resid_mid", "blocks.2.attn.hook_pattern"]
    saliency = vl.probe(sites, needs_grad=True)(lambda x, ctx: (x * ctx.grad).abs().sum())
    assert_same(*both("gemma3", samples[:2], saliency, batch_size=2))


def test_results_hold_under_autocast(samples):
    with torch.autocast("cpu", torch.bfloat16):
        results = both("gemma3", samples[:1], every_probe(exact=False), generate=REPLY)
    assert_same(*results, tolerance=2**-6)


def test_cache_hooks_and_generate_agree(photos):
    def silence(x, hook):
        hook.ctx["norm"] = x.norm()
        x[:, -1] = 0

    outputs = []
    for model in pair("gemma3"):
        batch = model.prepare(photos[0], "What?")
        hooks = [("blocks.1.hook_resid_mid", silence), *EDITS[0].as_hooks(batch)]
        with model.hooks(hooks):
            logits, cache = model.run_with_cache(batch, ["blocks.2.attn.*", "blocks.2.hook_visual"])
        norm = model.hook_dict["blocks.1.hook_resid_mid"].ctx["norm"]
        replies = [model.generate(batch, 3, fwd_hooks=given, return_type="tokens") for given in (hooks, [])]
        outputs.append([logits, dict(cache.items()), norm, replies, model.run_with_hooks(batch, hooks[:1])])
    torch.testing.assert_close(*outputs)


def test_the_wrapped_model_and_its_processor_are_unchanged(photos):
    hf_model, processor = vl.testing.tiny("gemma3")
    before = processor.to_json_string()
    vl.wrap(hf_model, processor, remote="local").probe(photos[0], vl.probes.CKA(), **QUIET)
    assert not any("forward" in vars(module) for module in hf_model.modules())
    assert processor.to_json_string() == before


def test_what_would_be_lost_is_refused(photos):
    model = pair("gemma3")[1]
    batch = model.prepare(photos[0])
    norm = vl.probe("blocks.0.hook_visual")(lambda x, ctx: x.norm())
    with pytest.raises(InputError, match="stays on the server"):
        model.run_with_hooks(batch, [("blocks.0.hook_visual", lambda x, hook, kept=[]: kept.append(x))])
    with pytest.raises(InputError, match=r"model\.probe"):
        model.run_with_hooks(batch, norm.as_hooks(batch))
    with pytest.raises(InputError, match="Backward"):
        model.run_with_cache(batch, "blocks.0.hook_visual", incl_bwd=True)
    with pytest.raises(InputError, match="edits="), model.hooks(EDITS[0].as_hooks(batch)):
        model.probe(photos[0], norm, **QUIET)
    with pytest.raises(InputError, match="its own weights"):
        vl.wrap(model.hf_model, model.processor, remote="http://127.0.0.1:9")


def test_errors_keep_their_kind_and_show_the_users_line(photos):
    model = pair("gemma3")[1]

    @vl.probe("blocks.0.hook_visual")
    def broken(x, ctx):
        return x[10_000]

    with pytest.raises(
        RemoteError, match=r"(?s)test_remote_local.py\", line \d+\n    return x\[10_000\].*IndexError"
    ):
        model.probe(photos[0], broken, **QUIET)
    with pytest.raises(NonFiniteError):
        model.probe(
            photos[0], broken, edits=[vl.edit("blocks.0.hook_resid_pre")(lambda x, ctx: x / 0)], **QUIET
        )
    with pytest.raises(SiteError, match="never fired"):
        model.probe(
            [vl.Sample(None, "Hello")], vl.probe("vision_projector.hook_out")(lambda x, ctx: 1), **QUIET
        )


def test_a_reply_from_nan_is_refused(photos):
    hf_model, processor = vl.testing.tiny("gemma3")
    hf_model.model.language_model.norm.weight.data[0] = torch.nan
    model = vl.wrap(hf_model, processor, remote="local")
    for hooks in ([], [("blocks.0.hook_visual", lambda x, hook: x / 2)]):
        with pytest.raises(NonFiniteError):
            model.generate(model.prepare(photos[0]), 2, fwd_hooks=hooks)


def test_attention_that_is_recomputed_wrongly_is_refused(photos):
    from vlm_lens.adapters.inside import Inside

    local = pair("gemma3")[0]
    model = vl.wrap(local.hf_model, local.processor, remote="local")
    model.adapter.inside = Inside(k_norms=())
    with pytest.raises(SiteError, match="differs from the model's own"):
        model.run_with_cache(model.prepare(photos[0]), "blocks.1.attn.hook_pattern")
