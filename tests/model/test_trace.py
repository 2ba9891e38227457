"""`model.trace` against TransformerLens's hooks at the same sites."""

import ast
import copy
from pathlib import Path

import nnsight
import pytest
import torch
from torch.testing import assert_close

import vlm_lens as vl
from vlm_lens.errors import InputError, SiteError

CLOSE = {"atol": 3e-5, "rtol": 1e-4}
PHOTO = vl.testing.photo(64, 48)


@pytest.fixture(params=["here", "shipped"])
def traced(request, gemma):
    """The tiny Gemma, or a twin whose blocks travel as they would to a server."""
    if request.param == "here":
        return gemma
    return vl.wrap(copy.deepcopy(gemma.hf_model), gemma.processor, remote="local")


@pytest.mark.slow
def test_every_site_is_read_and_edited_as_by_a_hook(family, samples):
    sites = [site for site in family.sites.every if (site.layer or 0) < 2]
    names = [site.name for site in sites]
    edited = [site.name for site in sites if site.writable][::3]
    batch = family.prepare_batch(samples[:2])
    with torch.no_grad(), family.trace(batch) as trace:
        found = nnsight.save({})
        for name in names:
            if name in edited:
                trace[name].mul_(0.9)
            found[name] = trace[name]
        logits = trace.logits.save()
    hooks = [(edited, lambda x, hook: x * 0.9)]
    expected, cache = family.run_with_cache(batch, names, fwd_hooks=hooks)
    assert_close(logits[:, -1], expected[:, -1], **CLOSE)
    tokens = batch.roles >= 0
    for site in sites:
        ours, theirs = (
            x.transpose(1, 2) if site.is_pattern else x for x in (found[site.name], cache[site.name])
        )
        rows = tokens if site.space == "sequence" else slice(None)
        assert_close(ours[rows], theirs[rows], **CLOSE, msg=lambda text, site=site: f"{site.name}: {text}")


def test_a_block_takes_variables_from_outside_and_keeps_only_what_it_saves(gemma, traced):
    batch, scale, kept = gemma.prepare(PHOTO), 2, "before"
    with traced.trace(batch) as trace:
        scale = scale + 1
        kept = "within"
        trace["blocks.1.hook_visual"] = trace["blocks.1.hook_visual"] * scale
        own = trace.model.model.language_model.layers[2].mlp.output.save()
        trace["blocks.3.hook_resid_mid"][:, -1] = 0
        last = trace.logits[0, -1].save()

    def clear(x, hook):
        x[:, -1] = 0

    hooks = [("blocks.1.hook_visual", lambda x, hook: x * 3), ("blocks.3.hook_resid_mid", clear)]
    assert_close(last, gemma(batch, fwd_hooks=hooks)[0, -1], **CLOSE)
    assert (scale, kept) == (2, "before") and own.shape == (*batch.shape, gemma.cfg.d_model)
    assert not any("forward" in vars(module) for module in traced.hf_model.modules())


def test_gradients_reach_a_site_that_is_worked_out(gemma, traced, request):
    request.addfinalizer(traced.hf_model.zero_grad)  # the model is shared
    batch, site = gemma.prepare(PHOTO), "blocks.1.hook_visual"
    with traced.trace(batch) as trace:
        visual = trace[site].requires_grad_()
        with trace.logits[0, -1, 7].backward():
            grad = visual.grad.save()
    cache = gemma.run_with_cache(batch, site, incl_bwd=True, metric=lambda logits: logits[0, -1, 7])[1]
    assert_close(grad, cache[f"{site}_grad"], **CLOSE)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("blocks.2.attn.hook_z", "blocks.1.attn.hook_z", "run past"),
        ("blocks.2.attn.hook_z", "blocks.*.hook_visual", "no site"),
        ("blocks.2.attn.hook_rot_k", "blocks.2.attn.hook_z", "can't be edited"),
    ],
)
def test_a_site_that_cannot_be_used_says_so(gemma, first, second, message):
    with pytest.raises(SiteError, match=message), gemma.trace(gemma.prepare(PHOTO)) as trace:
        trace[first].zero_()
        trace[second].save()


def test_a_trace_is_refused_while_edits_are_on(gemma):
    with gemma.edited(vl.edits.ablate(gemma, method="zero")), pytest.raises(InputError, match="without"):
        gemma.trace(gemma.prepare(PHOTO))


def test_nnsight_is_not_imported_with_a_local_model():
    """It changes every object. This follows the imports at the top of each file, which spares a new process."""
    root = Path(vl.__file__).parents[1]
    waiting, seen = {"vlm_lens.model.loading"}, set()
    while waiting:
        seen.add(name := waiting.pop())
        if (path := root / f"{name.replace('.', '/')}.py").exists():
            lines = ast.parse(path.read_text()).body
            waiting |= {line.module for line in lines if isinstance(line, ast.ImportFrom)}
            waiting |= {one.name for line in lines if isinstance(line, ast.Import) for one in line.names}
            waiting -= seen
    assert "vlm_lens.model.local_runner" in seen and not any(name.startswith("nnsight") for name in seen)
