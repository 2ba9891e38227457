"""The analyses with TransformerLens's `TransformerBridge`. Each cache holds only the names that are needed."""

import torch
from by_hand import cka_matrix, each_photo, image_mass, mean_norms, reply, top_words
from transformer_lens import TransformerBridge


def load(name, device):
    return TransformerBridge.boot_transformers(name, dtype=torch.float32, device=device)


def visual_states(bridge, inputs, image, tower=()):
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]
    options = {"use_cache": False, "output_attentions": False, "logits_to_keep": 1}
    _, cache = bridge.run_with_cache(
        inputs.pop("input_ids"), names_filter=[*tower, *names], **inputs, **options
    )
    return [cache[name] for name in tower] + [cache[name][0, image] for name in names]


def norms(bridge, photos, prompt):
    depth = bridge.original_model.config.vision_config.num_hidden_layers
    tower = [f"vision_encoder.encoder_layers.{layer}.hook_resid_post" for layer in range(depth)]

    def analyse(inputs, image):
        return mean_norms(visual_states(bridge, inputs, image, tower))

    return each_photo(analyse, bridge.processor, photos, prompt).mean(0)


def cka(bridge, photos, prompt):
    def analyse(inputs, image):
        return cka_matrix(visual_states(bridge, inputs, image))

    return each_photo(analyse, bridge.processor, photos, prompt).mean(0)


def lens(bridge, photos, prompt):
    def analyse(inputs, image):
        return top_words(visual_states(bridge, inputs, image), bridge.ln_final, bridge.unembed)

    return each_photo(analyse, bridge.processor, photos, prompt)


def attention(bridge, photos, prompt, tokens):
    """With a hook: a cache of the reply would take a second forward pass, and hold every matrix."""

    def analyse(inputs, image):
        rows = []

        def keep(pattern, hook):
            rows.append(pattern[0, :, -1].clone())

        with bridge.hooks([(f"blocks.{i}.attn.hook_pattern", keep) for i in range(bridge.cfg.n_layers)]):
            bridge.hf_generate(inputs.pop("input_ids"), **inputs, **reply(tokens))
        return image_mass(rows, image).view(tokens, -1).mean(0)

    return each_photo(analyse, bridge.processor, photos, prompt).mean(0)
