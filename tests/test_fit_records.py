"""Fitting a transport on a question file."""

import torch

import vlm_lens as vl

SITE = "blocks.1.hook_visual"


def fit(model, data, **options):
    return vl.fit_transport(model, data, "blend", SITE, sweeps=1, progress=False, **options)


def assert_same(one, other):
    assert one.meta == other.meta
    torch.testing.assert_close(one[SITE].parts, other[SITE].parts, rtol=0, atol=0)


def test_an_answer_changes_nothing(gemma, photos):
    records = [{"image": photo, "question": "Is it a kite?"} for photo in photos[:2]]
    assert_same(fit(gemma, [record | {"answer": "No, a drum."} for record in records]), fit(gemma, records))
