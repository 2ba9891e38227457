"""The examples of the top-level probes/ and hooks/ folders, which aren't installed, and a run of them all."""

import importlib.util
import sys
from pathlib import Path

import torch
from remote_cases import assert_same

import vlm_lens as vl

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("probes/*.py"), *ROOT.glob("hooks/*.py")])
QUIET = {"progress": False}


def load(path):
    """As a file that was copied elsewhere, so one that leans on its neighbours would fail."""
    spec = importlib.util.spec_from_file_location(f"example_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, path.stem, None) or getattr(module, path.stem.title().replace("_", ""))


EXAMPLES = {path.stem: load(path) for path in FILES}


def labelled(seed=0, prompt="What is it?"):
    """The object is the top left of the photo: half its width and a quarter of its height."""
    mask = torch.zeros(40, 64, dtype=torch.bool)
    mask[:10, :32] = True
    return vl.Sample(vl.testing.photo(64, 40, seed), prompt, id=str(seed), labels={"thing": mask})


def every_probe():
    return {
        "sink_tokens": EXAMPLES["sink_tokens"](factor=1.05),
        "effective_rank": EXAMPLES["effective_rank"](),
        "neighbour_similarity": EXAMPLES["neighbour_similarity"](),
        "object_heads": EXAMPLES["object_heads"]("thing"),
        "answer_depth": EXAMPLES["answer_depth"](),
    }


def every_edit(model):
    return {
        "prune_tokens": EXAMPLES["prune_tokens"](model, 1, 0.25),
        "shuffle_patches": EXAMPLES["shuffle_patches"](model),
        "merge_patches": EXAMPLES["merge_patches"](model),
        "boost_image": EXAMPLES["boost_image"](3),
    }


def assert_examples_agree(local, remote):
    """Each probe; each edit's own effect; then all the edits and the plain hook together, through a reply."""
    assert {*every_probe(), *every_edit(local), "knock_out_heads"} == EXAMPLES.keys()
    samples, models = [labelled(0), labelled(1, "Name the thing, please.")], (local, remote)
    assert_same(*(model.probe(samples, every_probe(), batch_size=2, **QUIET) for model in models))

    sweeps = [model.sweep(samples[0], every_edit(model), answer="A cat", by=(), **QUIET) for model in models]
    assert (abs(sweeps[0].data) > 1e-2).all()
    assert_same(*({"sweep": sweep} for sweep in sweeps))

    final = vl.probe("blocks.3.hook_resid_post", "generated", reduce="none")(lambda x, ctx: x)
    reply = {"generate": {"max_new_tokens": 3, "min_new_tokens": 3}, "batch_size": 2, **QUIET}
    assert_same(*(m.probe(samples, {"final": final}, edits=every_edit(m).values(), **reply) for m in models))

    hooks = EXAMPLES["knock_out_heads"]({1: [0], 2: [1, 3]})
    logits = [model.run_with_hooks(model.prepare(samples[0]), hooks).detach() for model in models]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
