"""What reuse saves on SmolVLM, as ratios within one run. Use an idle machine.

python benchmarks/reuse.py

Both sides of a ratio start from the photo, with nothing kept from earlier, and must give the same numbers.
"""

import statistics
import time

import torch

import vlm_lens as vl

FIRST, SECOND = "What is this?", "Is there a cat in the picture? Answer yes or no."

model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
photo = vl.data.example_photos()[0].images
torch.set_grad_enabled(False)


def timed(work):
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def second_question(ours, theirs):
    ratios = []
    for _ in range(5):
        model.forget()
        model.generate(model.prepare(photo, FIRST), 1)
        (fast, found), (slow, expected) = (
            timed(lambda f=f: f(model.prepare(photo, SECOND))) for f in (ours, theirs)
        )
        assert torch.equal(found, expected)
        ratios.append(slow / fast)
    spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
    return f"{statistics.median(ratios):.1f}x ({spread}; {slow:.2f} s against {fast:.2f} s)"


def rerun_for_each(sites):
    """The whole model once unedited and once a site, under plain hooks."""
    batch, model.reuse = model.prepare(photo, SECOND, answer="Yes"), False

    def score(hooks):
        logits = model.run_with_hooks(batch, hooks, use_cache=False, logits_to_keep=2)
        return logits[0, 0].log_softmax(-1)[batch.inputs["input_ids"][0, -1]]

    effects = torch.stack([score([(site, lambda x, hook: x * 0)]) for site in sites]) - score([])
    model.reuse = True
    return effects


def site_sweep():
    edit = vl.edits.ablate(model, sites="blocks.*.hook_visual", method="zero")
    model.forget()
    fast, found = timed(lambda: model.sweep(photo, edit, SECOND, answer="Yes", progress=False))
    slow, expected = timed(lambda: rerun_for_each(edit.sites))
    torch.testing.assert_close(torch.from_numpy(found.data.to_numpy()[0]), expected, rtol=1e-4, atol=1e-4)
    return f"{slow / fast:.1f}x ({slow:.1f} s against {fast:.1f} s for {len(edit.sites)} sites)"


def reply(tokens):
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    return second_question(
        lambda batch: model.generate(batch, return_type="tokens", **settings),
        lambda batch: model.hf_model.generate(**batch.inputs, **settings),
    )


print("second question, one-token reply:", reply(1))
print("second question, ten-token reply:", reply(10))
print("language-site sweep:", site_sweep())
