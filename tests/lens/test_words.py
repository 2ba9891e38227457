"""Words of several tokens, in the lens, in word edits and in the own-name control."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import vlm_lens as vl
from vlm_lens.errors import InputError
from vlm_lens.lens.words import spell

SITE = "blocks.1.hook_visual"


def plain(model, site=SITE):
    return vl.fit_transport(model, None, "identity", site)


def followed(model, photo, words, site=SITE):
    lens = vl.probes.Lens(plain(model, site), words=words)
    return model.probe([photo], lens, progress=False)["lens"]


def letters(model, text):
    return model.tokenizer.convert_tokens_to_ids(list(text.replace(" ", "")))


def test_a_word_is_spelled_in_the_fewest_tokens():
    pieces = ["[UNK]", "rain", "Rain", "##bow", "##b", "##oot", "R", "##AIN", "hat"]
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]")

    def ids(word):
        return [spelling.ids for spelling in spell(tokenizer, word)]

    assert ids("RAIN") == ids("rain") == [(1,), (2,)]
    assert ids("rainbow") == [(1, 3), (2, 3)]
    assert ids(" rain \n hat") == [(1, 8), (2, 8)]
    with pytest.raises(InputError, match="can't spell 'rain coat'"):
        spell(tokenizer, "rain coat")


@pytest.mark.parametrize("remote", [False, "local"])
def test_the_lens_takes_the_geometric_mean_even_of_tokens_too_rare_for_float32(photos, remote):
    hf_model, processor = vl.testing.tiny("idefics3")
    with torch.no_grad():
        hf_model.lm_head.weight *= 20
        local = vl.wrap(hf_model, processor, untiled=True)
        batch = local.prepare(photos[0])
        exact = hf_model(**batch.inputs).logits[batch.mask("image")].double().log_softmax(-1)
    words = ["fire engine", "fire escape", "the quick brown fox jumps over the lazy dog"]
    assert (exact[:, letters(local, words[2])].float().exp() == 0).any()
    model = vl.wrap(hf_model, processor, untiled=True, remote=remote)
    result = followed(model, photos[0], words, model.adapter.final_site.name)
    assert not result.notes
    for word in words:
        expected = sum(exact[:, letters(local, form)].mean(1).exp() for form in (word, word.capitalize()))
        found = result["chosen_probability"].sel(chosen=word).squeeze()
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_the_result_lists_the_tokens(gemma, photos):
    assert followed(gemma, photos[0], "ox")["chosen_items"].item() == "'o' + 'x', 'O' + 'x'"


@pytest.mark.parametrize("remote", [False, "local"])
def test_projecting_a_word_out_levels_its_tokens_mean_logit(photos, remote):
    model = vl.wrap(*vl.testing.tiny("gemma3"), remote=remote)
    edit = vl.edits.project_out(model, "fire engine", transport=plain(model))
    assert "' fire engine'" in edit.name
    scores = vl.probe(SITE, "image", reduce="none")(lambda x, ctx: ctx.unembed(x))
    before, after = (
        model.probe(photos[:1], {"s": scores}, edits=edits, progress=False)["s"].data.squeeze().to_numpy()
        for edits in ([], [edit])
    )
    engine, escape = letters(model, "fire engine"), letters(model, "fire escape")
    assert np.abs(before[:, engine].mean(1)).max() > 0.1
    assert np.abs(after[:, engine].mean(1)).max() < 1e-4
    assert np.abs(after[:, escape].mean(1)).max() > 0.1


def test_words_that_begin_alike_can_be_swapped_but_anagrams_cannot(gemma):
    edit = vl.edits.swap_words(gemma, "fire engine", "fire escape", transport=plain(gemma))
    assert "' fire engine', ' fire escape'" in edit.name
    with pytest.raises(InputError, match="same tokens"):
        vl.edits.swap_words(gemma, "12", "21", transport=plain(gemma))


@pytest.mark.filterwarnings("ignore:With only", "ignore:No concept is in")
@pytest.mark.parametrize(
    ("names", "tokens", "ids"),
    [
        (("7", "7 1", "7 2"), ["7", " 7 1", " 7 2"], [True, False, False]),
        (("-", "_", "/"), [""] * 3, [False] * 3),
    ],
)
def test_an_own_name_has_a_token_id_only_if_it_is_one_token(gemma, tmp_path, names, tokens, ids):
    data = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path / "coco", 4, 2))
    data = replace(data, concepts=(*names, "--", "__"))
    options = {"sites": SITE, "transports": "identity", "controls": "none", "draws": 20, "progress": False}
    controls = vl.dissect(gemma, data, tmp_path / "study", **options).controls
    own = controls[controls["control"] == "own name"][:3]
    assert own["token"].tolist() == tokens
    seven = gemma.tokenizer.convert_tokens_to_ids("7")
    assert own["token_id"].tolist() == [seven if single else -1 for single in ids]


@pytest.mark.real
def test_a_common_token_doesnt_make_a_word_likely(smolvlm):
    (cat,) = [sample for sample in vl.data.example_photos() if sample.id == "cat"]
    highest = followed(smolvlm, cat, ["to", "toaster"], "blocks.*.hook_visual")["chosen_probability"]
    highest = highest.max(["sample", "site", "patch"])
    assert highest.sel(chosen="to") > 0.05
    assert highest.sel(chosen="toaster") < 0.002
