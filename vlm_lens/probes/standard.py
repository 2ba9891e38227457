"""The probes that the `probe` and `demo` commands run."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from vlm_lens.adapters.sites import Selector
from vlm_lens.model.probing import Probe
from vlm_lens.probes.attention_mass import AttentionMass
from vlm_lens.probes.cka import CKA
from vlm_lens.probes.fourier import Fourier
from vlm_lens.probes.gates import Gates
from vlm_lens.probes.pca import PCA

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM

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
    if placed := [site.name for site in chosen if site.space not in model.adapter.placeless]:
        probes["fourier"] = Fourier(placed)
    if len(placed) < len(names):
        warnings.warn("Fourier leaves out the sites whose tokens have no place in the photo.", stacklevel=2)
    visual = in_layers(
        "hook_injected" if all(name.endswith("hook_injected") for name in names) else "hook_visual"
    )
    if visual and model.sites[visual[0]].width == model.cfg.d_model:  # as text is, to share a basis with it
        probes["pca"] = PCA(visual, TEXT)
    if layers:
        probes["attention_mass"] = AttentionMass(
            in_layers("cross_attn.hook_pattern") + in_layers("attn.hook_pattern")
        )
    if gated := [s.name for s in model.sites.select("blocks.*") if s.ungated and s.layer in layers]:
        probes["gates"] = Gates(gated)
    return probes
