"""SAELens's own SAEs with random weights, scaled to fire on some of a tiny model's tokens."""

import math

import sae_lens
import torch

import vlm_lens as vl

SITE = "blocks.1.hook_resid_post"
WIDTH = 48
KINDS = {
    "standard": ("StandardSAE", {}),
    "standard, not centred": ("StandardSAE", {"apply_b_dec_to_input": False}),
    "standard, layer norm": ("StandardSAE", {"normalize_activations": "layer_norm"}),
    "jumprelu": ("JumpReLUSAE", {}),
    "jumprelu, constant norm": ("JumpReLUSAE", {"normalize_activations": "constant_norm_rescale"}),
    "topk": ("TopKSAE", {"k": 5}),
    "topk, rescaled": ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    "abstopk": ("AbsTopKSAE", {"k": 5}),
    "gated": ("GatedSAE", {}),
    "matching pursuit": ("MatchingPursuitSAE", {"max_iterations": 4}),
}


def their_sae(model, kind="jumprelu", site=SITE, scale=0.03, **metadata):
    """`scale` is about the size of the site's activations."""
    name, options = KINDS[kind]
    where = model.sites[site]
    d_in = where.width * (model.adapter.text_config.num_attention_heads if where.heads else 1)
    said = sae_lens.saes.sae.SAEMetadata(
        **{"model_name": model.identity["name"], "hook_name": site, **metadata}
    )
    sae = getattr(sae_lens, name)(getattr(sae_lens, f"{name}Config")(d_in, WIDTH, metadata=said, **options))
    generator = torch.Generator().manual_seed(0)
    for name, weight in sae.named_parameters():
        size = {"W_enc": 1 / math.sqrt(d_in), "W_dec": 1 / math.sqrt(d_in), "r_mag": 0.3}.get(name, scale / 3)
        weight.data = size * torch.randn(weight.shape, generator=generator)
        if name == "threshold":
            weight.data.abs_()
    return sae.requires_grad_(False)


def both(model, *args, **options):
    """SAELens's SAE, and ours of it."""
    theirs = their_sae(model, *args, **options)
    return theirs, vl.sae.load(model, theirs)


def measured(model, photos):
    """Every SAE probe under every SAE edit, in one run."""
    saes = {kind: both(model, kind)[1] for kind in ("standard", "jumprelu", "topk")}
    edits = [
        vl.edits.steer_features(model, saes["standard"], 3, by=0.2),
        vl.edits.ablate_features(model, saes["topk"], range(20), tokens="all"),
        vl.edits.splice(model, saes["jumprelu"], lambda features, ctx: 2 * features),
    ]
    probes = {
        "error": vl.probes.Reconstruction(saes["jumprelu"]),
        "top": vl.probes.TopPatches(saes["topk"], top=2, words=0),
        "maps": vl.probes.FeatureMaps(saes["standard"], [3, 4]),
        "neurons": vl.probes.TopPatches("blocks.2.mlp.hook_post", [0, 1], top=2, words=2),
    }
    return model.probe(photos[:2], probes, edits=edits, progress=False)
