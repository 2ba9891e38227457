"""Word maps and replies, to compare between a local model and a remote one."""

from dataclasses import replace

import numpy as np

import vlm_lens as vl

ALLOWED = "abcdefgh,.!?"


def name_the_site(x, ctx):
    return [ctx.site] * len(x)


def assert_same_words(local, remote, samples, methods):
    """Over a forced answer, and over a reply that is cut off."""
    kept = set(local.tokenizer.encode(ALLOWED, add_special_tokens=False))
    others = [n for n in range(local.adapter.text_config.vocab_size) if n not in kept]
    options = {"generate": {"max_new_tokens": 2, "suppress_tokens": others}, "progress": False}
    data = [replace(samples[0], answer="a b"), samples[1]]
    probes = {method: vl.probes.WordMaps(method) for method in methods}
    probes["text"] = vl.probe("blocks.0.hook_resid_post", "last", reduce="none")(name_the_site)
    expected, actual = (model.probe(data, probes, **options) for model in (local, remote))
    assert expected["text"].dataset.equals(actual["text"].dataset)
    for method in methods:
        a = expected[method].data
        assert a.coords.equals(actual[method].data.coords)
        assert actual[method].meta["replies"] == expected[method].meta["replies"]
        np.testing.assert_allclose(actual[method].data, a, rtol=0, atol=2e-3 * float(a.max() - a.min()))
    return data, actual[methods[0]]
