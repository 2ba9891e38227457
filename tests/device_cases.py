"""Everything that the library computes from a model, as numbers that can be compared between placements."""

import numpy as np
import torch

import vlm_lens as vl
from vlm_lens.probes.standard import standard_probes

PROMPT = "What is in this picture?"
REPLY = {"max_new_tokens": 3, "min_new_tokens": 3}
PHOTOS = [vl.testing.photo(*size, seed=seed) for seed, size in enumerate([(70, 45), (40, 80), (33, 33)])]
TOWER = "vision_encoder.encoder_layers.1.hook_resid_post"


def visual(model):
    """An early and a late site of visual tokens."""
    sites = model.sites.select("blocks.*.hook_visual")
    return [sites[0].name, sites[-1].name]


def arrays(results):
    return {
        f"{name}/{field}": values.to_numpy()
        for name, result in results.items()
        for field, values in result.dataset.items()
        if values.dtype.kind == "f" and not field.endswith("_sem")
    }


def probes(model, folder):
    chosen = standard_probes(model) | {
        "pooled": vl.probes.CKA(
            [TOWER, *visual(model)], unbiased=True, exclude_high_norm=True, max_tokens=12
        ),
        "segments": vl.probes.AttentionMass(segments={"word": "picture", "left": (0, 0, 20, 80)}),
    }
    return arrays(model.probe(PHOTOS[:2], chosen, PROMPT, generate=REPLY, batch_size=2, progress=False))


def own_probes(model, folder):
    @vl.probe(sites=visual(model), tokens="image", needs_grad=True)
    def attribution(x, ctx):
        words = ctx.unembed(x).softmax(-1).max() + (x @ ctx.unembed_rows([5, 6]).T).mean()
        return {"credit": (x * ctx.grad).sum(), "words": words, "left": x[ctx.boxes[:, 0] < 20].mean()}

    @vl.edit(sites=[visual(model)[0], "blocks.2.attn.hook_pattern"])
    def halve(x, ctx):
        return x / 2

    return arrays(model.probe(PHOTOS[:2], attribution, PROMPT, edits=[halve], batch_size=2, progress=False))


def cache(model, folder):
    batch = model.prepare_batch(PHOTOS[:2], PROMPT, answer="A cat")
    logits, cached = model.run_with_cache(batch, incl_bwd=True)
    reply = model.generate(
        batch, 2, fwd_hooks=[(visual(model)[0], lambda x, hook: x / 2)], return_type="tokens"
    )
    return {"logits": logits, "reply": reply, "gradient": cached[f"{visual(model)[0]}_grad"]}


def decompositions(model, folder):
    _, cached = model.run_with_cache(model.prepare(PHOTOS[0], PROMPT))
    parts = cached.decompose_resid(pos_slice=-1)
    return {"credit": cached.logit_attrs(parts, "a", pos_slice=-1), "lens": cached.logit_lens().values[-1]}


def heads(model, folder):
    _, cached = model.run_with_cache(model.prepare(PHOTOS[0], PROMPT))
    return {"heads": cached.get_full_resid_decomposition(expand_neurons=False, pos_slice=-1)}


def lens(model, folder):
    found = {}
    for method in ["ridge", "jacobian", "tuned", *["blend"] * model.adapter.in_context]:
        transport = vl.fit_transport(
            model, PHOTOS, method, [TOWER, visual(model)[0]], sweeps=1, progress=False
        )
        transport.save(folder / f"{method}.safetensors")
        page = vl.look(model, PHOTOS[0], folder / f"{method}.safetensors", words="a")
        found[method] = page.result.data.to_numpy()
    return found


def study(model, folder):
    data = vl.data.coco_panoptic(vl.testing.write_coco(folder / "coco", fit=3, heldout=2))
    done = vl.dissect(
        model, data, folder / "study", sites=visual(model)[0], sweeps=1, draws=20, progress=False
    )
    done.apply(model, PHOTOS[0])
    return {"iou": done.detectors["fit_iou"].to_numpy()}


def edits(model, folder):
    e, site = vl.edits, visual(model)[0]
    left, recorded = e.box(0, 0, 20, 80), e.record(model, PHOTOS, site, progress=False)
    transport = vl.fit_transport(model, PHOTOS, "ridge", site, progress=False)
    chosen = {
        "mean": e.ablate(model, left, site),
        "recorded": e.ablate(model, e.random_like(left), site, source=recorded),
        "resampled": e.ablate(model, e.patches([0, 3]), site, method="resample", source=recorded),
        "patched": e.patch(model, vl.testing.photo(seed=7), left, site),
        "low": e.low_pass(model, 0.25, sites=site),
        "high": e.high_pass(model, 0.25, sites=TOWER),
        "out": e.project_out(model, "a", transport=transport),
        "added": e.add_word(model, "a", transport=transport, random=0),
        "swapped": e.swap_words(model, "a", "b", transport=transport),
        "blocked": e.block_attention(model),
    }
    options = {"prompt": PROMPT, "answer": "A cat", "progress": False}
    whole = model.sweep(PHOTOS[:1], chosen, by=(), **options)
    found = {"whole": whole.data.to_numpy()}
    for method in ("exact", "attribution"):
        swept = model.sweep(PHOTOS[:1], chosen["mean"], by="patch", method=method, batch_size=4, **options)
        found[method] = swept.data.to_numpy()
    with model.edited(chosen["mean"], chosen["blocked"]):
        return found | {"logits": model(model.prepare(PHOTOS[0], PROMPT))}


def checks(model, folder):
    return {"passed": np.array(bool(vl.testing.check(model)))}


def search(model, folder):
    """Features on the model's device, and labels on the CPU, as a user would have them."""
    features = model.run_with_cache(model.prepare(PHOTOS[0], PROMPT))[1][visual(model)[1]][0]
    labelled = (torch.arange(len(features))[:, None] % torch.tensor([2, 3]) == 0).float()
    found = vl.stats.best_detectors(features, model.W_U.T, labelled, torch.ones(len(features)))
    grid = features[:16].reshape(4, 4, -1)
    return {
        "iou": found.iou,
        "cka": vl.stats.cka(features, features.cpu().square()),
        "fourier": vl.stats.relative_log_amplitude(grid),
        "angles": vl.stats.principal_angles(features[:8], features[8:]),
    }


CASES = [probes, own_probes, cache, decompositions, heads, lens, search, study, edits, checks]


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys() and found
    for name, values in expected.items():
        scale = max(float(np.nanmax(np.abs(values), initial=0)), 1e-3)
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance * scale, err_msg=name)


def numbers(case, model, folder):
    folder.mkdir()
    found = case(model, folder)
    return {name: x.detach().cpu().float().numpy() if torch.is_tensor(x) else x for name, x in found.items()}
