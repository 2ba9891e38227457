"""The top patches of neurons, for features.md."""

import vlm_lens as vl


def draw(model, photos):
    probe = vl.probes.TopPatches("blocks.15.mlp.hook_post", top=6, one_per_photo=False)
    top = model.probe(list(photos.values()), probe, progress=False)["toppatches"]
    yield "top-patches.jpg", top.plot(most=6)
