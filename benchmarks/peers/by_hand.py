"""What a user of any peer writes: the inputs, and the maths on the activations."""

import torch


def encode(processor, photo, prompt):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[photo], do_image_splitting=False, return_tensors="pt")
    return inputs, inputs["input_ids"][0] == processor.image_token_id


@torch.no_grad()
def each_photo(analyse, processor, photos, prompt):
    """One call a photo, so that its activations are freed before the next."""
    return torch.stack([analyse(*encode(processor, photo, prompt)) for photo in photos])


def mean_norms(states):
    return torch.stack([x.norm(dim=-1).mean() for x in states])


def cka_matrix(states):
    """One Gram matrix a layer, not two for each pair."""
    x = torch.stack(states)
    x = x - x.mean(1, keepdim=True)
    grams = torch.nn.functional.normalize((x @ x.mT).flatten(1))
    return grams @ grams.T


def top_words(states, norm, head):
    """A layer at a time, since its logits take 13 MB."""
    tops = [head(norm(x)).softmax(-1).topk(5) for x in states]
    return torch.stack([torch.stack([top.values, top.indices]) for top in tops], 1)


def image_mass(rows, image):
    """`rows` has the last query's weights, [head, key], for each step and within it each layer."""
    return torch.stack([row[:, : len(image)][:, image].sum(-1).mean() for row in rows])


def reply(tokens):
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
