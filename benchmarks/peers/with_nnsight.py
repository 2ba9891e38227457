"""The analyses with nnsight's saves. Each trace stops after the last layer."""

import nnsight
import torch
from by_hand import cka_matrix, each_photo, image_mass, mean_norms, reply, top_words


def load(name, device):
    options = {"dtype": torch.float32, "device": device, "dispatch": True}
    return nnsight.TransformersModel(name, task="image-text-to-text", **options)


def load_for_attention(name, device):
    model = load(name, device)
    model.model.text_model.set_attn_implementation("eager")  # the tower keeps its fast kernel
    return model


def visual_states(model, inputs, image, tower=()):
    with model.trace(**inputs, use_cache=False) as tracer:
        states = nnsight.save([layer.output for layer in tower])
        for layer in model.model.text_model.layers:
            states.append(layer.output[0, image])
        tracer.stop()
    return states


def norms(model, photos, prompt):
    def analyse(inputs, image):
        return mean_norms(visual_states(model, inputs, image, model.model.vision_model.encoder.layers))

    return each_photo(analyse, model.processor, photos, prompt).mean(0)


def norms_in_the_trace(model, photos, prompt):
    """Saves no activation, which is what a probe does."""

    def analyse(inputs, image):
        with model.trace(**inputs, use_cache=False) as tracer:
            tower = mean_norms(layer.output for layer in model.model.vision_model.encoder.layers)
            language = mean_norms(layer.output[0, image] for layer in model.model.text_model.layers)
            both = torch.cat([tower, language]).save()
            tracer.stop()
        return both

    return each_photo(analyse, model.processor, photos, prompt).mean(0)


def cka(model, photos, prompt):
    def analyse(inputs, image):
        return cka_matrix(visual_states(model, inputs, image))

    return each_photo(analyse, model.processor, photos, prompt).mean(0)


def lens(model, photos, prompt):
    def analyse(inputs, image):
        return top_words(visual_states(model, inputs, image), model.model.text_model.norm, model.lm_head)

    return each_photo(analyse, model.processor, photos, prompt)


def attention(model, photos, prompt, tokens):
    def analyse(inputs, image):
        with model.generate(**inputs, **reply(tokens)) as tracer:
            rows = nnsight.save([])
            for _ in tracer.iter[:tokens]:
                for layer in model.model.text_model.layers:
                    rows.append(layer.self_attn.output[1][0, :, -1].clone())  # a view would hold the matrix
        return image_mass(rows, image).view(tokens, -1).mean(0)

    return each_photo(analyse, model.processor, photos, prompt).mean(0)
