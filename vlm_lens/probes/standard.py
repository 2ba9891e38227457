"""The probes that the `probe` and `demo` commands run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vlm_lens.adapters.sites import Selector
from vlm_lens.hooks.decorators import Probe
from vlm_lens.probes.attention_mass import AttentionMass
from vlm_lens.probes.cka import CKA
from vlm_lens.probes.fourier import Fourier
from vlm_lens.probes.pca import PCA

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM

TEXT = ("text", "generated")  # a prompt alone is too short to measure, so the model's reply counts too


def standard_probes(model: HookedVLM, sites: Selector | None = None) -> dict[str, Probe]:
    """`sites` are where visual tokens are read. Text and attention are read in the same language layers."""
    chosen = model.sites.select(sites or "blocks.*.hook_visual")
    names = [site.name for site in chosen]
    probes: dict[str, Probe] = {"cka_image": CKA(names)}
    layers = (
        [site.layer for site in chosen if site.part == "language"] if sites else range(model.cfg.n_layers)
    )

    def in_layers(hook: str) -> list[str]:
        return [name for layer in layers if (name := f"blocks.{layer}.{hook}") in model.sites]

    if layers:
        probes["cka_text"] = CKA(in_layers("hook_resid_post"), TEXT)
    probes["fourier"] = Fourier(names)
    if visual := in_layers("hook_visual"):
        probes["pca"] = PCA(visual, TEXT)
    if layers:
        probes["attention_mass"] = AttentionMass(in_layers("attn.hook_pattern"))
    return probes
