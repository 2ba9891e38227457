"""What `model.probe` promises to any probe."""

import numpy as np
import pytest
import torch
import xarray as xr
from torch.testing import assert_close

import vlm_lens as vl
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REPLY = {"max_new_tokens": 4}


def mean_norm(x, ctx):
    return x.norm(dim=-1).mean()


norm = vl.probe("blocks.*.hook_visual")(mean_norm)
norms = vl.probe("blocks.*.hook_visual", reduce="none")(mean_norm)


@vl.edit(sites="blocks.1.hook_visual")
def halve(x, ctx):
    return x / 2


class Largest:
    """A class probe as a user would write it."""

    sites, tokens = "blocks.*.hook_resid_post", "text"

    def read(self, x, ctx):
        return x.abs().max()

    def update(self, state, readings, ctx):
        return readings if state is None else self.merge(state, readings)

    def merge(self, a, b):
        return {site: torch.maximum(a[site], b[site]) for site in a}


def all_probes():
    built_in = vl.probes
    return {
        "norm": norm,
        "norms": norms,
        "largest": Largest(),
        "cka": built_in.CKA(["vision_encoder.*.hook_resid_post", "blocks.*.hook_visual"]),
        "text": built_in.CKA(tokens=("text", "generated"), unbiased=True),
        "fourier": built_in.Fourier(["vision_projector.hook_out", "blocks.*.hook_visual"]),
        "pca": built_in.PCA(max_tokens=20),
        "mass": built_in.AttentionMass(),
    }


def assert_same(a, b):
    for name in a:
        for field in a[name].dataset:
            atol = 0.02 if field == "principal_angle" else 1e-4  # degrees
            xr.testing.assert_allclose(a[name][field], b[name][field], atol=atol, rtol=1e-4)


def test_a_probe_sees_what_the_cache_holds(gemma, samples):
    probe = vl.probe("blocks.2.hook_resid_post", tokens="image", reduce="none")(mean_norm)
    result = gemma.probe(samples, probe, batch_size=4)["mean_norm"]
    for sample in samples:
        batch = gemma.prepare_batch([sample])
        x = gemma.run_with_cache(batch)[1]["blocks.2.hook_resid_post"][batch.inputs["token_type_ids"] == 1]
        assert result.data.sel(sample=sample.id).item() == pytest.approx(
            x.norm(dim=-1).mean().item(), rel=1e-5
        )


def test_means_errors_and_groups_follow_from_the_samples(model, samples):
    whole = model.probe(samples, {"mean": norm, "each": norms})
    each = whole["each"].data
    np.testing.assert_allclose(whole["mean"].data, each.mean("sample"))
    np.testing.assert_allclose(whole["mean"].sem, each.std("sample", ddof=1) / 2)
    assert whole["mean"].data.dims == ("site",) and (whole["mean"].count == 4).all()
    by_task = model.probe(samples, {"mean": norm, "each": norms}, groupby="task")
    np.testing.assert_allclose(
        by_task["mean"].data.sel(task="count"), each.sel(sample=["b", "d"]).mean("sample")
    )
    assert by_task["each"]["task"].sel(sample="c") == "what"


def test_batched_equals_single(model, samples):
    single = model.probe(samples, all_probes(), generate=REPLY, edits=[halve])
    assert_same(single, model.probe(samples, all_probes(), generate=REPLY, edits=[halve], batch_size=3))


def test_sharing_a_pass_changes_nothing(gemma, samples):
    together = gemma.probe(samples, all_probes(), generate=REPLY)
    for name in ("norm", "largest", "cka", "pca"):
        assert_same(gemma.probe(samples, {name: all_probes()[name]}), together)


def test_merged_halves_equal_the_whole(model, samples):
    probes = {name: probe for name, probe in all_probes().items() if name != "norms"}
    reducers = {name: p.reducer(model) if hasattr(p, "reducer") else p for name, p in probes.items()}
    whole, first, second = (
        reduce(model, part, reducers, Options(generate=REPLY)) for part in (samples, samples[:2], samples[2:])
    )
    assert_close(whole.plan.merge(second.states, first.states), whole.states)


def test_probes_share_one_pass_that_stops_after_the_last_site(photos):
    model, calls = vl.wrap(*vl.testing.tiny("gemma3")), []
    for i, layer in enumerate(model.hf_model.model.language_model.layers):
        layer.register_forward_pre_hook(lambda *_, i=i: calls.append(i))
    probes = {"a": vl.probes.CKA("blocks.[01].hook_visual"), "b": vl.probes.Fourier("blocks.0.hook_visual")}
    model.probe(photos[:2], probes)
    assert calls == [0, 1, 0, 1]
    model.probe(photos[:1], probes, early_stop=False)
    assert calls[4:] == [0, 1, 2, 3]


def test_every_kind_of_data_gives_the_same(gemma, photos, tmp_path):
    import datasets

    for i, photo in enumerate(photos):
        photo.save(tmp_path / f"{i}.PNG")
    (tmp_path / "notes.txt").write_text("stray")
    expected = gemma.probe(photos, {"norm": norm})
    table = datasets.Dataset.from_dict({"image": photos, "task": list("abab")})
    for data in (
        tmp_path,
        str(tmp_path),
        iter(photos),
        table,
        table.to_iterable_dataset(),
        map(np.array, photos),
    ):
        results = gemma.probe(data, {"norm": norm})
        assert_same(results, expected)
        assert results["norm"].meta["data_fingerprint"] == expected["norm"].meta["data_fingerprint"]
    assert list(gemma.probe(table, {"norm": norm}, groupby="task")["norm"]["task"]) == ["a", "b"]


def test_the_progress_bar_counts_samples(gemma, photos, capsys):
    gemma.probe(photos, norm, batch_size=2, limit=3)
    assert "3/3" in capsys.readouterr().err


def test_a_class_probe_without_presentation_is_labelled_by_site(gemma, samples):
    result = gemma.probe(samples[:1], Largest())["largest"]
    batch = gemma.prepare_batch(samples[:1])
    x = gemma.run_with_cache(batch)[1]["blocks.3.hook_resid_post"][batch.mask("prompt")]
    assert result.data.sel(site="blocks.3.hook_resid_post") == pytest.approx(x.abs().max().item())


def test_edits_and_probes_work_as_plain_hooks(model, samples):
    batch = model.prepare_batch(samples[:2])
    by_hand = model.run_with_hooks(batch, fwd_hooks=[("blocks.1.hook_visual", lambda x, hook: x / 2)])
    hooks = norms.as_hooks(batch)
    assert torch.equal(model.run_with_hooks(batch, fwd_hooks=halve.as_hooks(batch) + hooks), by_hand)
    edited, plain = (
        model.probe(samples[:2], norms, edits=edits)["mean_norm"].data for edits in ([halve], [])
    )
    np.testing.assert_allclose(hooks.result().data, edited, rtol=1e-5)
    np.testing.assert_allclose(
        edited.sel(site="blocks.1.hook_visual") * 2, plain.sel(site="blocks.1.hook_visual")
    )


def test_hooks_made_for_one_batch_refuse_another(gemma, samples):
    first, second = gemma.prepare(samples[0].images, "ab"), gemma.prepare(samples[1].images, "cd")
    with pytest.raises(InputError, match="another batch"):
        gemma.run_with_hooks(second, fwd_hooks=halve.as_hooks(first))


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_post", "blocks.0.attn.hook_pattern"])
def test_an_edit_holds_through_a_cached_generation(gemma, samples, site):
    edit = vl.edit(site)(lambda x, ctx: x.flip(1))
    batch = gemma.prepare_batch(samples[:2])
    ids = gemma.generate(batch, 5, fwd_hooks=edit.as_hooks(batch), return_type="tokens")
    grow = {"attention_mask": 1, "token_type_ids": 0}
    inputs = {
        name: torch.nn.functional.pad(batch.inputs[name], (0, 4), value=value) for name, value in grow.items()
    }
    hooks = [(site, lambda x, hook: x.flip(1 if "pattern" in site else -1))]
    uncached = gemma.run_with_hooks(batch, hooks, input_ids=ids[:, :-1], position_ids=None, **inputs)
    assert torch.equal(uncached[:, -5:].argmax(-1), ids[:, -5:])


def test_generated_tokens_end_where_each_reply_does(tiny, samples):
    model = tiny("idefics3")
    batch = model.prepare_batch(samples[:2])
    ids = model.generate(batch, 6, return_type="tokens")[:, -6:].tolist()
    eos = next(token for token in ids[0][1:] if token not in ids[1] and token != ids[0][0])
    probe = vl.probe("blocks.0.hook_resid_post", "generated", reduce="none")(lambda x, ctx: ctx.token_ids)
    settings = {"max_new_tokens": 6, "eos_token_id": eos}
    seen = model.probe(samples[:2], {"ids": probe}, generate=settings, batch_size=2)["ids"].data[:, 0]
    assert seen[0].dropna("value_0").values.tolist() == ids[0][: ids[0].index(eos)]
    assert seen[1].values.tolist() == ids[1][:5]  # the last token never enters the model


def test_sampled_replies_do_not_depend_on_order(gemma, samples):
    probe = vl.probe("blocks.0.hook_resid_post", "generated")(lambda x, ctx: ctx.token_ids.sum())
    settings = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4}
    runs = [
        gemma.probe(data, {"p": probe}, generate=settings, batch_size=2) for data in (samples, samples[::-1])
    ]
    assert_same(*runs)


def test_gradients_reach_a_probe(model, photos):
    samples = [vl.Sample(photos[0], "Hi", "yes"), vl.Sample(photos[1], "Well, what?")]
    probe = vl.probe("blocks.1.hook_visual", needs_grad=True, reduce="none")(
        lambda x, ctx: (x * ctx.grad).sum()
    )
    result = model.probe(samples, {"p": probe}, batch_size=2)["p"]
    for value, sample in zip(result.data[:, 0], samples, strict=True):
        _, cache = model.run_with_cache(model.prepare_batch([sample]), "blocks.1.hook_visual", incl_bwd=True)
        used = model.prepare_batch([sample]).patches("blocks.1.hook_visual")[0].used
        expected = (cache["blocks.1.hook_visual"] * cache["blocks.1.hook_visual_grad"])[0, used].sum()
        assert value.item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)


def test_probes_compute_in_float32_under_autocast(gemma, photos):
    probe = vl.probe("blocks.0.hook_attn_out")(lambda x, ctx: torch.finfo((x @ x.T).dtype).bits)
    with torch.autocast("cpu", torch.bfloat16):
        assert gemma.probe(photos[0], {"bits": probe})["bits"].data.item() == 32


def test_nan_is_counted_out_and_said(gemma, samples):
    probe = vl.probe("blocks.0.hook_visual")(lambda x, ctx: float("nan") if ctx.sample_id == "a" else 2)
    with pytest.warns(UserWarning, match="NaN"):
        result = gemma.probe(samples, {"p": probe})["p"]
    assert (result.data.item(), result.count.item()) == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"data": [vl.Sample(None, "Hi")]}, SiteError, "has no image"),
        ({"data": []}, InputError, "no samples"),
        ({"data": [{"picture": "cat.jpg"}]}, InputError, "no 'image'"),
        ({"data": "nowhere"}, InputError, "No such photo or folder"),
        ({"groupby": "colour"}, InputError, "no 'colour'"),
        ({"probes": mean_norm}, InputError, "isn't a probe"),
        ({"probes": vl.probes.CKA}, InputError, "Pass an instance"),
        ({"probes": vl.probe("blocks.0.hook_visual")(lambda x, ctx: x[:, 0])}, InputError, "reduce='none'"),
        (
            {"edits": [vl.edit("blocks.0.hook_visual")(lambda x, ctx: None)]},
            InputError,
            "must return a tensor",
        ),
        (
            {"edits": [vl.edit("blocks.0.hook_resid_post", "answer")(lambda x, ctx: x)]},
            SiteError,
            "no answer",
        ),
    ],
)
def test_bad_input_names_its_cause(gemma, samples, arguments, error, words):
    with pytest.raises(error, match=words):
        gemma.probe(**{"data": samples, "probes": norm, **arguments})
