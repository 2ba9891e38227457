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


def test_a_file_with_its_own_columns_and_image_folder(gemma, photos, tmp_path):
    (tmp_path / "pictures").mkdir()
    for number, photo in enumerate(photos[:2]):
        photo.save(tmp_path / f"pictures/{number}.png")
    (tmp_path / "questions.csv").write_text("shot,problem,answer\n0.png,A kite?,no\n1.png,A kite?,yes\n")
    layout = {"columns": {"shot": "image", "problem": "prompt"}, "image_folder": tmp_path / "pictures"}
    assert_same(fit(gemma, tmp_path / "questions.csv", **layout), fit(gemma, photos[:2], prompt="A kite?"))
