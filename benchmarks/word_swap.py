"""What SmolVLM says of a cat once "cat" is swapped for "dog" in its visual tokens.

python benchmarks/word_swap.py
"""

import vlm_lens as vl

QUESTION = "What animal is this? Answer in one sentence."
SITES = {
    "projector": "vision_projector.hook_out",
    "language layer 3": "blocks.3.hook_visual",
    "language layer 15": "blocks.15.hook_visual",
}

model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True)
batch = model.prepare(vl.data.example_photos()[0].images, QUESTION)
print(f"unedited: {model.generate(batch, 16)!r}")
for name, sites in SITES.items():
    for strength in (1, 2, 4):
        for control in (None, 0):
            edit = vl.edits.swap_words(model, "cat", "dog", sites=sites, strength=strength, random=control)
            with model.edited(edit):
                reply = model.generate(batch, 16)
            print(
                f"{name}, strength {strength}, {'swap' if control is None else 'random direction'}: {reply!r}"
            )
