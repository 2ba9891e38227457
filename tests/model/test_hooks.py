"""HookedVLM against the Hugging Face model that it wraps."""

import pytest
import torch
from torch.testing import assert_close
from transformer_lens import ActivationCache, HookedRootModule
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import vlm_lens as vl
from vlm_lens.errors import InputError, NonFiniteError, SiteError


def everything(name):
    return True


def snapshot(hf_model):
    """All that hooking could leave behind. Transformers adds hooks of its own on some first calls."""
    return (
        [(len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m))) for m in hf_model.modules()],
        [(w.requires_grad, w.grad is None, w._version) for w in hf_model.parameters()],
        sorted(vars(ALL_ATTENTION_FUNCTIONS)),
        hf_model.config._attn_implementation,
    )


def eager_twin(model):
    hf_model, _ = vl.testing.tiny(model.hf_model.config.model_type)
    hf_model.set_attn_implementation("eager")
    return hf_model


def test_hooked_logits_are_bitwise_the_models_own(model, samples):
    batch = model.prepare_batch(samples[:2])
    with torch.no_grad():
        expected = model.hf_model(**batch.inputs).logits
        hooked = model.run_with_hooks(batch, fwd_hooks=[(everything, lambda x, hook: x)])
    logits, cache = model.run_with_cache(batch, everything)
    assert isinstance(model, HookedRootModule) and isinstance(cache, ActivationCache)
    assert torch.equal(hooked, expected) and torch.equal(logits, expected)
    assert list(cache) == list(model.sites)  # all fired, in the declared order


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_model_is_unchanged_even_after_a_hook_raises(model, photos, error):
    batch = model.prepare(photos[0], "Hi")
    logits, before = model(batch), snapshot(model.hf_model)

    def fail(x, hook):
        raise error

    with pytest.raises(error):
        model.run_with_hooks(batch, fwd_hooks=[("blocks.2.attn.hook_pattern", fail)])
    with pytest.raises(error):
        model.probe(photos, vl.probe("blocks.2.attn.hook_z", needs_grad=True)(fail))
    model.run_with_cache(batch, incl_bwd=True)
    assert snapshot(model.hf_model) == before
    assert not model.list_hooks() and torch.equal(model(batch), logits)


def test_every_writable_site_changes_the_logits(model, photos):
    batch = model.prepare(photos[0], "What is it?")
    last = f"blocks.{model.cfg.n_layers - 1}.hook_visual"
    with torch.no_grad():
        logits = model(batch)
        for name, site in model.sites.items():
            if site.writable:
                edited = model.run_with_hooks(batch, fwd_hooks=[(name, lambda x, hook: x.flip(-1))])
                # Nothing follows the last block, so its visual tokens reach only their own logits.
                rows = slice(None) if name == last else -1
                assert not torch.allclose(edited[:, rows], logits[:, rows], atol=1e-6, rtol=0), name


@pytest.mark.parametrize("hook", ["hook_resid_mid", "hook_attn_out", "hook_visual", "attn.hook_pattern"])
def test_an_edit_in_place_equals_one_that_is_returned(model, photos, hook):
    batch, name = model.prepare(photos[0], "Hi"), f"blocks.1.{hook}"

    def in_place(x, hook):
        x *= 0.5

    with torch.no_grad():
        returned = model.run_with_hooks(batch, fwd_hooks=[(name, lambda x, hook: x * 0.5)])
        assert torch.equal(model.run_with_hooks(batch, fwd_hooks=[(name, in_place)]), returned)


def test_the_stream_is_the_sum_of_its_updates_under_edits(model, photos):
    batch = model.prepare(photos[0], "Hi")
    with model.hooks(
        [("*.1.hook_attn_out", lambda x, hook: x * 3), ("*.1.hook_mlp_out", lambda x, hook: -x)]
    ):
        _, cache = model.run_with_cache(batch)
    for block in (name.removesuffix("hook_resid_pre") for name in cache if name.endswith("hook_resid_pre")):
        pre, attn, mid, mlp, post = (
            cache[f"{block}hook_{part}"]
            for part in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
        )
        assert_close(pre + attn, mid)
        assert_close(mid + mlp, post)


def test_a_read_only_site_refuses_an_edit(gemma, photos):
    with pytest.raises(SiteError, match="read-only"):
        gemma.run_with_hooks(
            gemma.prepare(photos[0]), fwd_hooks=[("blocks.0.attn.hook_rot_k", lambda x, hook: -x)]
        )


def test_the_lens_at_the_last_block_equals_the_logits(model, photos):
    logits, cache = model.run_with_cache(model.prepare(photos[0]))
    assert torch.equal(model.head.unembed(cache["resid_post", -1]), logits)


def test_patterns_equal_eager_attention(model, samples):
    batch = model.prepare_batch(samples[:2])
    _, cache = model.run_with_cache(batch)
    eager, found = eager_twin(model), {}
    for site in model.sites.select("blocks.*.attn.hook_pattern"):
        module = eager.get_submodule(site.module)
        module.register_forward_hook(lambda _, args, out, name=site.name: found.update({name: out[1]}))
    eager(**batch.inputs)
    real = batch.roles >= 0
    for name, expected in found.items():
        assert_close(cache[name].transpose(1, 2)[real], expected.transpose(1, 2)[real], atol=1e-5, rtol=0)


def test_a_padded_batch_equals_its_samples_alone(model, samples):
    chosen = (
        samples[:2] if model.adapter.paradigm == "lw-gc" else [*samples, vl.Sample(None, "No photo here")]
    )
    logits = model(model.prepare_batch(chosen))
    for row, sample in zip(logits, chosen, strict=True):
        alone = model(model.prepare_batch([sample]))[0]
        assert_close(row[-len(alone) :], alone, atol=1e-4, rtol=0)


def test_samples_that_padding_would_change_are_not_batched(tiny, samples):
    with pytest.raises(InputError, match="Prepare them apart"):
        tiny("mllama").prepare_batch(samples)


@pytest.mark.parametrize(
    "name",
    [
        "vision_encoder.encoder_layers.1.hook_resid_post",
        "blocks.1.hook_visual",
        "blocks.1.hook_resid_mid",
        "blocks.1.hook_attn_out",
        "blocks.2.attn.hook_pattern",
    ],
)
def test_cached_gradients_match_finite_differences(model, photos, name):
    batch = model.prepare(photos[0], "Hi", answer="ok")
    ids = batch.inputs["input_ids"][0, -2:]

    def score(logits):
        return logits[0, -3:-1].double().log_softmax(-1)[[0, 1], ids].sum()

    grad = model.run_with_cache(batch, name, incl_bwd=True)[1][f"{name}_grad"]
    step = 1e-3 * grad / grad.norm()
    with torch.no_grad():
        up, down = (
            score(model.run_with_hooks(batch, [(name, lambda x, hook, s=s: x + s)])) for s in (step, -step)
        )
    assert float(up - down) / 2e-3 == pytest.approx(float(grad.norm()), rel=0.03)


def test_backward_hooks_fire_on_a_frozen_model(photos):
    hf_model, processor = vl.testing.tiny("gemma3")
    model, seen = vl.wrap(hf_model.requires_grad_(False), processor), []
    hooks = [("blocks.1.hook_resid_post", lambda grad, hook: seen.append(grad))]
    model.run_with_hooks(model.prepare(photos[0]), bwd_hooks=hooks)[0, -1, 5].backward()
    assert len(seen) == 1 and seen[0].any()


def test_pos_slice_follows_each_sites_own_axes(gemma, photos):
    batch = gemma.prepare(photos[0])
    _, full = gemma.run_with_cache(batch)
    _, last = gemma.run_with_cache(batch, pos_slice=-1, remove_batch_dim=True)
    assert torch.equal(last["blocks.1.attn.hook_rot_q"], full["blocks.1.attn.hook_rot_q"][0, -1:])
    assert torch.equal(last["blocks.1.attn.hook_pattern"], full["blocks.1.attn.hook_pattern"][0, :, -1:])
    assert torch.equal(last["blocks.1.hook_visual"], full["blocks.1.hook_visual"][0])


def test_generate_is_the_models_own_and_hooks_see_each_step(model, samples):
    batch, steps = model.prepare_batch(samples[:2]), []
    expected = model.hf_model.generate(**batch.inputs, max_new_tokens=4, do_sample=False)
    hooks = [("blocks.0.attn.hook_pattern", lambda x, hook: steps.append(hook.ctx["step"]))]
    assert torch.equal(model.generate(batch, 4, fwd_hooks=hooks, return_type="tokens"), expected)
    assert steps == [0, 1, 2, 3]
    assert model.generate(batch, 4)[1] == model.generate(model.prepare_batch(samples[1:2]), 4)
    with pytest.raises(InputError, match="num_beams"):
        model.generate(batch, 4, fwd_hooks=hooks, num_beams=2)


def test_a_site_that_never_fires_is_an_error(model):
    batch = model.prepare(None, "Only text")
    assert "blocks.0.hook_resid_post" in model.run_with_cache(batch)[1]
    with pytest.raises(SiteError, match="never fired"):
        model.run_with_cache(batch, "vision_projector.hook_out")
    with pytest.raises(SiteError, match="never fired"):
        model.run_with_hooks(batch, fwd_hooks=[("vision_projector.hook_out", lambda x, hook: x)])


def test_a_non_finite_activation_names_its_site(gemma, photos):
    with gemma.hooks([("blocks.1.hook_mlp_out", lambda x, hook: x / 0)]):
        with pytest.raises(NonFiniteError, match=r"blocks\.1\.hook_mlp_out"):
            gemma.run_with_cache(gemma.prepare(photos[0]))
        with pytest.raises(NonFiniteError, match=r"blocks\.1\.hook_visual"):
            gemma.probe(photos, vl.probes.Fourier())


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("blocks.2.hook_resid_pots", "blocks.2.hook_resid_post"),
        ("blocks.*.hook_visaul", "blocks.*.hook_visual"),
        ("blocks.9.hook_resid_post", "blocks.{0..3}.hook_resid_post"),
    ],
)
def test_a_mistyped_site_suggests_the_nearest(gemma, photos, name, hint):
    batch = gemma.prepare(photos[0])
    for attempt in (
        lambda: gemma.run_with_cache(batch, name),
        lambda: gemma.run_with_hooks(batch, fwd_hooks=[(name, print)]),
        lambda: gemma.probe(photos, vl.probes.CKA(name)),
    ):
        with pytest.raises(SiteError) as caught:
            attempt()
        assert hint in str(caught.value)
    assert not gemma.list_hooks()


def test_sites_are_listed_by_kind(tiny):
    listing = repr(tiny("mllama").sites)
    assert "blocks.{1,3}.hook_visual" in listing and len(listing.splitlines()) < 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: vl.load(object()), "vl.wrap"),
        (lambda folder: vl.load(folder, device="cpu"), "device_map='cpu'"),
        (lambda folder: vl.load(folder, untilled=True), "Did you mean 'untiled'"),
        (lambda folder: vl.dry_run.probe(folder, [], vl.probes.CKA()), "first argument is the model"),
    ],
)
def test_slips_in_loading_are_named(call, message, tmp_path):
    for part in vl.testing.tiny("gemma3"):
        part.save_pretrained(tmp_path)
    with pytest.raises(vl.errors.InputError, match=message):
        call(str(tmp_path))
