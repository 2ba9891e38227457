"""The analyses with this library. Its results also hold standard errors, labels and provenance."""

import numpy as np
from by_hand import reply

import vlm_lens as vl


def load(name, device):
    return vl.load(name, dtype="float32", device_map=device, untiled=True)


def norms(model, photos, prompt):
    @vl.probe(sites=["vision_encoder.*.hook_resid_post", "blocks.*.hook_visual"], tokens="image")
    def norm(x, ctx):
        return x.norm(dim=-1).mean()

    return model.probe(photos, norm, prompt, progress=False)["norm"].data


def cka(model, photos, prompt):
    return model.probe(photos, vl.probes.CKA(), prompt, progress=False)["cka"].data


def lens(model, photos, prompt):
    identity = vl.fit_transport(model, method="identity", sites="blocks.*.hook_visual")
    words = model.probe(photos, vl.probes.Lens(identity), prompt, progress=False)["lens"]
    return np.stack([words["probability"], words["token_id"]], 1)


def attention(model, photos, prompt, tokens):
    results = model.probe(photos, vl.probes.AttentionMass(), prompt, generate=reply(tokens), progress=False)
    return results["attention_mass"].data.sel(segment="image")
