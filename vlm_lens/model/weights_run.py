"""A run for reducers that need only the model's weights, wherever those are."""

from __future__ import annotations

from torch import Tensor

from vlm_lens.data.samples import Sample
from vlm_lens.engine.reducers import Measuring
from vlm_lens.model.feeding import Options
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.run import reduce


def measure_weights(model: HookedVLM, reducer: Measuring) -> dict[str, Tensor]:
    """What the reducer measures while the unedited model reads one word. It needn't name a site."""
    # The first layer of self-attention, since those of cross-attention don't run without a photo.
    layer = next(site.layer for site in model.sites.values() if site.keys == "sequence")
    reducer.sites = f"blocks.{layer}.hook_resid_pre"
    outer = model.edits
    try:
        model.edits = ()
        run = reduce(model, [Sample(None, "a")], {"weights": reducer}, Options(progress=False))
    finally:
        model.edits = outer
    fields: dict[str, Tensor] = run.states["weights"][None][0][1]
    return fields
