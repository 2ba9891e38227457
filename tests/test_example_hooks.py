"""The top-level hooks/ folder, against the same changes made to the Hugging Face model directly."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from example_cases import EXAMPLES, QUIET, labelled

import vlm_lens as vl
from vlm_lens.errors import InputError

REPLY = {"max_new_tokens": 5, "min_new_tokens": 5}


@pytest.fixture(scope="module")
def model():
    """With eager attention, whose mask is a tensor that is added to the scores."""
    hf_model, processor = vl.testing.tiny("idefics3")
    hf_model.set_attn_implementation("eager")
    return vl.wrap(hf_model, processor)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@contextmanager
def biased(layers, change):
    """`change(mask)` alters in place a copy of each of these layers' masks, [query, key]."""

    def hook(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        change(mask[0, 0])
        return args, {**kwargs, "attention_mask": mask}

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def assert_same_text(model, batch, edit, directly):
    """The text's logits, and then each step of a cached reply against one uncached pass."""
    text, length = ~batch.mask("image")[0], batch.roles.shape[1]
    with model.edited(edit):
        logits = model(batch)[0]
        ids = model.generate(batch, return_type="tokens", **REPLY)
    with directly:
        expected = model.hf_model(**{**batch.inputs, "input_ids": ids, "attention_mask": ids * 0 + 1}).logits[
            0
        ]
    torch.testing.assert_close(logits[text], expected[:length][text], rtol=1e-4, atol=1e-4)
    expected[:, model.tokenizer.eos_token_id] = -math.inf
    assert ids[0, length:].tolist() == expected[length - 1 : -1].argmax(-1).tolist()
    assert ids.tolist() != model.generate(batch, return_type="tokens", **REPLY).tolist()


def test_pruning_is_masking_the_least_attended_tokens(model):
    batch = model.prepare(labelled())
    image = batch.mask("image")[0].nonzero()[:, 0]
    weights = model.hf_model(**batch.inputs, output_attentions=True).attentions[1][0, :, -1, image].mean(0)
    dropped = image[weights.topk(len(image) * 3 // 4, largest=False).indices]
    directly = biased(
        model.hf_model.model.text_model.layers[2:], lambda mask: mask.index_fill_(1, dropped, -1e9)
    )
    assert_same_text(model, batch, EXAMPLES["prune_tokens"](model, after=1, keep=0.25), directly)


def test_pruning_is_blind_to_a_forced_answer(model):
    plain, forced = (model.prepare(replace(labelled(), answer=answer)) for answer in (None, "A zebra"))
    with model.edited(EXAMPLES["prune_tokens"](model, after=0, keep=0.25)):
        logits = model(plain)
        torch.testing.assert_close(model(forced)[:, : logits.shape[1]], logits, rtol=1e-4, atol=1e-4)


def test_pruning_refuses_what_it_cannot_do(model, tiny):
    for arguments in [(tiny("lw-at"), 1), (model, 3), (model, 1, 50)]:
        with pytest.raises(InputError, match="Pruning needs"):
            EXAMPLES["prune_tokens"](*arguments)
    with pytest.raises(InputError, match="sweep it whole"):
        model.sweep(labelled(), EXAMPLES["prune_tokens"](model, 1), **QUIET)


def test_boosting_is_adding_to_the_scores(model):
    batch = model.prepare(labelled())
    image = batch.mask("image")[0].nonzero()[:, 0]

    def raise_image(mask):
        is_image = torch.isin(torch.arange(len(mask)), image)
        mask += math.log(8) * (~is_image[:, None] & is_image)

    directly = biased(model.hf_model.model.text_model.layers, raise_image)
    assert_same_text(model, batch, EXAMPLES["boost_image"](8), directly)


def test_boosting_says_when_no_layer_mixes_photo_and_text(tiny):
    with (
        pytest.raises(InputError, match="scale_gates"),
        tiny("lw-gc").edited(EXAMPLES["boost_image"](2)) as model,
    ):
        model(model.prepare(labelled()))


@pytest.mark.parametrize("size", [2, 3])
def test_merging_is_average_pooling_of_each_tile(model, size):
    def pooled(module, args, tiles):
        grids = tiles.unflatten(1, (4, 4)).permute(0, 3, 1, 2)
        means = torch.nn.functional.avg_pool2d(grids, size, ceil_mode=True)
        return means.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., :4, :4].flatten(2).mT

    @contextmanager
    def directly():
        with model.hf_model.model.connector.register_forward_hook(pooled):
            yield

    assert_same_text(model, model.prepare(labelled()), EXAMPLES["merge_patches"](model, size), directly())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "lw-at"])
def test_shuffling_is_one_permutation_within_tiles_at_every_input(tiny, family):
    model = tiny(family)
    sites, orders = model.sites.visual_inputs, []
    number = vl.edit(sites, "image")(lambda x, ctx: torch.arange(len(x))[:, None].expand_as(x))
    read = vl.probe(sites, "image", reduce="none")(lambda x, ctx: {"from": x[:, 0], "tile": ctx.patches.tile})
    for seed in (0, 1):
        edits = [number, EXAMPLES["shuffle_patches"](model, seed)]
        found = model.probe(labelled(), {"read": read}, edits=edits, **QUIET)["read"]
        order, tile = found["from"].values[0].astype(int), found["tile"].values[0, 0]
        assert (order == order[0]).all() and (tile[order[0]] == tile).all()
        assert sorted(order[0]) == list(range(len(tile))) != order[0].tolist()
        orders.append(order[0].tolist())
    assert orders[0] != orders[1]


def test_knocking_out_heads_is_zeroing_their_output_weights():
    model = vl.wrap(*vl.testing.tiny("idefics3"))
    batch, layers = model.prepare(labelled()), model.hf_model.model.text_model.layers
    logits = model.run_with_hooks(batch, EXAMPLES["knock_out_heads"]({1: [0], 2: [1, 3]}))
    assert not torch.allclose(logits, model(batch), atol=1e-2)
    for layer, head in [(1, 0), (2, 1), (2, 3)]:
        layers[layer].self_attn.o_proj.weight[:, 8 * head : 8 * head + 8] = 0
    torch.testing.assert_close(logits, model.hf_model(**batch.inputs).logits)
