"""The analyses with `output_hidden_states` and `output_attentions`."""

import torch
from by_hand import cka_matrix, each_photo, image_mass, mean_norms, reply, top_words
from transformers import AutoModelForImageTextToText, AutoProcessor


def load(name, device):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32, device_map=device)
    model.config.text_config.tie_last_hidden_states = False  # or the last state has passed the final norm
    return model, AutoProcessor.from_pretrained(name)


def load_for_attention(name, device):
    model, processor = load(name, device)
    model.model.text_model.set_attn_implementation("eager")  # the tower keeps its fast kernel
    return model, processor


def visual_states(model, inputs, image):
    output = model.model(**inputs, output_hidden_states=True, use_cache=False)  # without the logits
    return [x[0, image] for x in output.hidden_states[1:]]


def norms(loaded, photos, prompt):
    model, processor = loaded

    def analyse(inputs, image):
        pixels = inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask")
        tower = model.model.get_image_features(*pixels, output_hidden_states=True)
        states = visual_states(model, {**inputs, "mm_encoder_outputs": {"image": tower}}, image)
        return mean_norms([*tower.hidden_states[1:], *states])

    return each_photo(analyse, processor, photos, prompt).mean(0)


def cka(loaded, photos, prompt):
    model, processor = loaded

    def analyse(inputs, image):
        return cka_matrix(visual_states(model, inputs, image))

    return each_photo(analyse, processor, photos, prompt).mean(0)


def lens(loaded, photos, prompt):
    model, processor = loaded

    def analyse(inputs, image):
        return top_words(visual_states(model, inputs, image), model.model.text_model.norm, model.lm_head)

    return each_photo(analyse, processor, photos, prompt)


def attention(loaded, photos, prompt, tokens):
    model, processor = loaded

    def analyse(inputs, image):
        output = model.generate(
            **inputs, **reply(tokens), output_attentions=True, return_dict_in_generate=True
        )
        rows = [weights[0, :, -1] for step in output.attentions for weights in step]
        return image_mass(rows, image).view(tokens, -1).mean(0)

    return each_photo(analyse, processor, photos, prompt).mean(0)
