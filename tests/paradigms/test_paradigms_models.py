"""The reference models against their definitions."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import vlm_lens as vl
from vlm_lens.errors import InputError, UnsupportedModelError
from vlm_lens.paradigms import build
from vlm_lens.testing.parts import byte_tokenizer, photo, text_config, vision_config

VARIANTS = ["in-ct", "lw-gc", "lw-at", "hybrid"]
PHOTOS = [photo(seed=0), photo(40, 80, seed=1), photo(seed=2)]
TEXTS = ["Is <image> like <image> at all?", "<image> What?", "No picture here."]
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=VARIANTS)
def pair(request, tiny):
    return tiny(request.param).hf_model, tiny(request.param).processor


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-4)


def save_parts(folder, encoder, language):
    """As they are published: the encoder beside a text tower, and a tokenizer without <image>."""
    tokenizer = byte_tokenizer()
    text = text_config(tokenizer, head_dim=8, tie_word_embeddings=language == "qwen2")
    words = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    both = hf.AutoConfig.for_model(encoder, vision_config=vision_config(), text_config=words)
    torch.manual_seed(0)
    tower = hf.AutoModel.from_config(both)
    bare = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(language, **text))
    for part in (tower, hf.SiglipImageProcessor()):
        part.save_pretrained(folder / "encoder")
    for part in (bare, tokenizer):
        part.save_pretrained(folder / "language")
    return tower.eval(), bare.eval()


@pytest.mark.parametrize(
    ("variant", "encoder", "language"), [("lw-gc", "siglip", "llama"), ("lw-gc-3", "clip", "qwen2")]
)
def test_new_lw_gc_is_exactly_its_language_model(tmp_path, variant, encoder, language):
    tower, bare = save_parts(tmp_path, encoder, language)
    model, processor = build(variant, tmp_path / "encoder", tmp_path / "language")
    assert list(model.model.injectors) == (["0", "3"] if variant == "lw-gc-3" else ["0", "1", "2", "3"])
    inputs = processor(PHOTOS[:2], TEXTS[0])
    assert torch.equal(model(**inputs).logits, bare(inputs["input_ids"]).logits)
    # The encoder is the published one, read at its last block but one.
    hooked = vl.wrap(model, processor)
    batch = hooked.prepare(PHOTOS[0])
    theirs = tower.vision_model(batch.inputs["pixel_values"], output_hidden_states=True).hidden_states[-2]
    close(hooked.run_with_cache(batch)[1]["vision_projector.hook_in"], theirs[:, encoder == "clip" :])
    model.model.injectors["3"].alpha += 0.5
    assert not torch.equal(model(**inputs).logits, bare(inputs["input_ids"]).logits)


def rotate(x, position, theta):
    """Rotary embedding of [head, d] as a product of complex numbers."""
    half = x.shape[-1] // 2
    turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(
        1j * position * theta ** (-torch.arange(half) / half)
    )
    return torch.cat([turned.real, turned.imag], -1)


def slow_logits(model, processor, text, photos):
    """The paper's formula, a token at a time, over the list of tokens that IN-CT would have."""
    core, config = model.model, model.config
    language, theta = core.language_model, config.text_config.rope_parameters["rope_theta"]
    states = core.vision_tower(processor.image_processor(photos, return_tensors="pt")["pixel_values"])
    pictures = iter(states.last_hidden_state[:, int(config.has_cls) :])
    tokens, position = [], 0  # [is injected, position, vector]
    for token in processor.tokenizer(text)["input_ids"]:
        for feature in next(pictures) if token == config.image_token_id else [None]:
            if feature is None:
                tokens.append([False, position, language.embed_tokens.weight[token]])
            else:
                tokens.append([True, position, feature])
                if config.paradigm == "hybrid":
                    tokens.append([False, position, core.connector(feature)])
            position += 1
    for i, layer in enumerate(language.layers):
        attention, keys, values = layer.self_attn, [], []
        for token in tokens:
            injected, position, h = token
            x = layer.input_layernorm(core.injectors[str(i)].connector(h) if injected else h)
            q, k, v = (getattr(attention, f"{name}_proj")(x).view(-1, 8) for name in "qkv")
            if hasattr(attention, "q_norm"):
                q, k = attention.q_norm(q), attention.k_norm(k)
            keys.append(rotate(k, position, theta).repeat_interleave(2, 0))
            values.append(v.repeat_interleave(2, 0))
            if not injected:
                weights = ((torch.stack(keys) * rotate(q, position, theta)).sum(-1) / 8**0.5).softmax(0)
                h = h + attention.o_proj((weights[..., None] * torch.stack(values)).sum(0).flatten())
                token[2] = h + layer.mlp(layer.post_attention_layernorm(h))
    return model.lm_head(language.norm(torch.stack([h for injected, _, h in tokens if not injected])))


@pytest.mark.parametrize("variant", ["lw-at", "hybrid", "qwen3"])
def test_injected_keys_follow_the_papers_formula(tiny, tmp_path, variant):
    if variant == "qwen3":  # which norms its keys
        save_parts(tmp_path, "siglip", "qwen3")
        model, processor = build("lw-at", tmp_path / "encoder", tmp_path / "language")
        for name, weight in model.named_parameters():
            if "connector" in name or "k_norm" in name:
                weight.normal_(0, 0.5)
    else:
        model, processor = tiny(variant).hf_model, tiny(variant).processor
    close(
        model(**processor(PHOTOS[:2], TEXTS[0])).logits[0],
        slow_logits(model, processor, TEXTS[0], PHOTOS[:2]),
    )


def test_lw_gc_follows_the_papers_formula(tiny):
    hooked = tiny("lw-gc")
    _, cache = hooked.run_with_cache(hooked.prepare(PHOTOS[0], "What?"))
    block, h = hooked.hf_model.model.injectors["1"], cache["blocks.0.hook_resid_post"][0, -1]
    visual = block.visual_layernorm(block.connector(cache["vision_projector.hook_in"][0]))
    attention = block.cross_attn
    q = attention.q_proj(block.input_layernorm(h)).view(4, 8)
    k, v = (
        part(visual).view(-1, 2, 8).repeat_interleave(2, 1) for part in (attention.k_proj, attention.v_proj)
    )
    z = (((k * q).sum(-1) / 8**0.5).softmax(0)[..., None] * v).sum(0)
    h = h + block.alpha.tanh() * attention.o_proj(z.flatten())
    h = h + block.beta.tanh() * block.mlp(block.post_attention_layernorm(h))
    close(cache["blocks.1.hook_resid_pre"][0, -1], h)


def test_lw_at_visual_tokens_pass_no_ffn_and_form_no_query(tiny):
    model, processor = tiny("lw-at").hf_model, tiny("lw-at").processor

    def flops(**inputs):
        with FlopCounterMode(display=False) as counter:
            model(**inputs)
        counts = counter.get_flop_counts()
        return {name: sum(counts[name].values()) for name in counts if "language_model.layers" in name}

    inputs = processor(PHOTOS[:2], TEXTS[0])
    shown, blind = flops(**inputs), flops(input_ids=inputs["input_ids"])
    parts = [name for name in blind if name.endswith(("mlp", "q_proj", "o_proj"))]
    assert len(parts) == 12
    assert all(shown[name] == blind[name] > 0 for name in parts)


def test_lw_at_has_in_cts_positions(tiny):
    def positions(variant):
        model, seen = tiny(variant).hf_model, []
        rotary = model.model.language_model.rotary_emb

        def note(_, args, kwargs):
            seen.append((kwargs["position_ids"] if kwargs else args[1])[0])

        with rotary.register_forward_pre_hook(note, with_kwargs=True):
            model(**(inputs := tiny(variant).processor(PHOTOS[:2], TEXTS[0])))
        return seen, inputs["input_ids"][0] == model.config.image_token_id

    (in_ct,), visual = positions("in-ct")
    (keys, text), _ = positions("lw-at")
    assert torch.equal(keys, in_ct[visual])
    assert torch.equal(text, in_ct[~visual])


def test_text_before_an_image_cannot_see_it(pair):
    model, processor = pair
    first, second, third = (
        model(**processor(shown, TEXTS[0])).logits[0] for shown in (PHOTOS[:2], PHOTOS[::2], PHOTOS[1:])
    )
    before, after = len("Is "), len(" at all?")
    gap = after + 64 * model.config.in_context
    assert torch.equal(first[:before], third[:before])
    assert torch.equal(first[:-gap], second[:-gap])
    assert (first[-after:] != second[-after:]).any(-1).all()
    assert (first[before:] != third[before:]).any(-1).all()
    close(first[:before], model(**processor(text="Is ")).logits[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(pair, side):
    model, processor = pair
    inputs = processor(PHOTOS, TEXTS, padding_side=side)
    logits = model(**inputs).logits
    for row, shown in enumerate([PHOTOS[:2], PHOTOS[2:], None]):
        close(
            logits[row, inputs["attention_mask"][row].bool()], model(**processor(shown, TEXTS[row])).logits[0]
        )


def test_cached_generation_equals_uncached_also_after_loading(pair, tmp_path):
    for part in pair:
        part.save_pretrained(tmp_path)
    loaded = (
        hf.AutoModelForImageTextToText.from_pretrained(tmp_path),
        hf.AutoProcessor.from_pretrained(tmp_path),
    )
    runs = [
        model.generate(**processor(PHOTOS, TEXTS), use_cache=cached, **GREEDY)
        for model, processor in (pair, loaded)
        for cached in (False, True)
    ]
    for run in runs[1:]:
        assert torch.equal(run.sequences, runs[0].sequences)
        close(torch.stack(run.logits), torch.stack(runs[0].logits))


def test_beams_keep_their_own_pictures(pair):
    model, processor = pair
    beams = {"num_beams": 2, "max_new_tokens": 3, "min_new_tokens": 3, "repetition_penalty": 1.2}
    together = model.generate(**processor(PHOTOS, TEXTS[:2]), **beams)[:, -3:]
    for row, shown in enumerate([PHOTOS[:2], PHOTOS[2:]]):
        assert torch.equal(
            together[row], model.generate(**processor(shown, TEXTS[row]), use_cache=False, **beams)[0, -3:]
        )


def test_a_cache_takes_later_text_and_images(pair):
    model, processor = pair
    whole, cache, parts = processor(PHOTOS[:2], TEXTS[0]), None, []
    cut = 5 + 64 * model.config.in_context
    for span, tiles in (
        (slice(2), None),
        (slice(2, cut), slice(1)),
        (slice(cut, -2), slice(1, 2)),
        (slice(-2, None), None),
    ):
        pixels = tiles and whole["pixel_values"][tiles]
        counts = tiles and whole.get("visual_counts")
        output = model(whole["input_ids"][:, span], pixels, counts, past_key_values=cache, use_cache=True)
        cache, parts = output.past_key_values, [*parts, output.logits]
    close(torch.cat(parts, 1), model(**whole).logits)


def test_checkpointing_keeps_every_gradient(pair):
    def gradients(checkpointing, photos, texts):
        model = copy.deepcopy(pair[0]).train()
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": True})
        inputs, calls = pair[1](photos, texts), []
        model.model.language_model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        with torch.enable_grad():
            model(**inputs, labels=inputs["input_ids"].clamp(max=200)).loss.backward()
        assert len(calls) == 1 + checkpointing
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    close(gradients(True, PHOTOS, TEXTS), gradients(False, PHOTOS, TEXTS))
    # Processes wait for each other's gradients, so text alone must give every weight one.
    assert gradients(True, None, TEXTS[2]).isfinite().all()


def test_inputs_that_do_not_fit_are_refused(pair):
    model, processor = pair
    inputs = processor(PHOTOS[:2], TEXTS[0])
    with pytest.raises(InputError, match="room for 128 visual tokens, but the images make 0"):
        model(**{**inputs, "pixel_values": None})
    with pytest.raises(InputError, match="has 2 <image> but 1 came"):
        processor(PHOTOS[:1], TEXTS[0])
    if not model.config.in_context:
        with pytest.raises(InputError, match="only later text sees"):
            processor(PHOTOS[:1], "Look: <image>")


def test_the_processor_serves_chat_templates_and_names_what_it_cannot_do(tiny):
    processor = tiny("lw-at").processor
    content = [{"type": "image", "image": PHOTOS[0]}, {"type": "text", "text": "What?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    torch.testing.assert_close(dict(inputs), tiny("lw-at").prepare(PHOTOS[0], "What?").inputs)
    with pytest.raises(InputError, match="can't take truncation"):
        processor(text="What?", truncation=True)


def test_unfit_parts_are_refused(tmp_path):
    save_parts(tmp_path, "siglip", "mistral")
    parts = tmp_path / "encoder", tmp_path / "language"
    with pytest.raises(UnsupportedModelError, match="sliding"):
        build("lw-at", *parts)
    with pytest.raises(InputError, match="Unknown variant"):
        build("lw-at-4", *parts)
    with pytest.raises(UnsupportedModelError, match="can't be built on 'mistral'"):
        build("in-ct", parts[1], parts[1])


@pytest.mark.parametrize("variant", ["lw-at", "hybrid"])
def test_probes_know_the_injected_keys(tiny, samples, variant):
    hooked = tiny(variant)
    segments = {
        "word": "picture",
        "injected": lambda ctx: torch.arange(len(ctx.key_roles)) < ctx.injected_keys,
    }
    probe = vl.probes.AttentionMass(segments=segments, reduce="none")
    longer = vl.Sample(samples[2].images, "Which picture is the nicer, <image> or <image> here?", id="two")
    options = {"generate": {"max_new_tokens": 3, "min_new_tokens": 3}, "progress": False}
    mass = hooked.probe([samples[0], longer], probe, batch_size=2, **options)["attention_mass"]["by_step"]
    eager, batch = copy.deepcopy(hooked.hf_model), hooked.prepare_batch([samples[0]])
    eager.set_attn_implementation("eager")
    steps = eager.generate(**batch.inputs, **GREEDY, output_attentions=True).attentions
    rows = [layers[2][0, :, -1].mean(0) for layers in steps[:3]]
    ours = mass.sel(sample="a", site="blocks.2.attn.hook_pattern")
    word = len(rows[0]) - len("picture?\nA:")
    for name, keys in (("injected", slice(64)), ("word", slice(word - 1, word + 7))):
        assert ours.sel(segment=name).values == pytest.approx(
            [float(row[keys].sum()) for row in rows], abs=1e-5
        )
    assert mass.sum("segment").values == pytest.approx(1, abs=1e-5)


def test_blocking_attention_to_injected_keys_hides_the_picture(tiny):
    @vl.edit(sites="blocks.*.attn.hook_pattern")
    def blind(x, ctx):
        kept = x * (ctx.key_roles != vl.ROLES.index("image"))
        return kept / kept.sum(-1, keepdim=True)

    hooked = tiny("lw-at")
    batch = hooked.prepare_batch(
        [vl.Sample(PHOTOS[0], "What?"), vl.Sample(PHOTOS[1], "What?"), vl.Sample(PHOTOS[:2])]
    )
    plain, edited = hooked(batch)[:, -1], hooked.run_with_hooks(batch, blind.as_hooks(batch))[:, -1]
    assert (plain[0] - plain[1]).abs().max() > 0.1
    torch.testing.assert_close(edited[0], edited[1], atol=2e-3, rtol=0)


def test_the_hybrid_offers_both_streams(tiny):
    hooked = tiny("hybrid")
    _, cache = hooked.run_with_cache(batch := hooked.prepare(PHOTOS[0]))
    close(cache["blocks.1.hook_visual"][0], cache["blocks.1.hook_resid_post"][batch.mask("image")])
    connector = hooked.hf_model.model.injectors["1"].connector
    close(cache["blocks.1.hook_injected"], connector(cache["vision_projector.hook_in"]))
    result = hooked.probe(PHOTOS, vl.probes.PCA("blocks.*.hook_injected"), progress=False)["pca"]
    assert list(result["site"].values) == [f"blocks.{i}.hook_injected" for i in range(4)]


@pytest.mark.parametrize(("sizes", "frames"), [([(100, 37)], 0), ([(45, 70), (70, 45)], 0), ([(70, 45)], 2)])
def test_tiles_and_frames_have_true_boxes(tiny, sizes, frames):
    from vlm_lens.testing.oracle import box_errors

    processor = copy.copy(tiny("lw-at").processor)
    processor.max_tiles = 4
    hooked = vl.wrap(tiny("lw-at").hf_model, processor)
    assert len(hooked.prepare(photo(100, 37)).inputs["pixel_values"]) == 1 + 3
    assert max(box_errors(hooked, sizes, ["blocks.1.hook_visual"], frames).values()) < 0.15
    untiled = vl.wrap(hooked.hf_model, processor, untiled=True)
    assert len(untiled.prepare(photo(100, 37)).inputs["pixel_values"]) == 1
