"""How well an SAE reconstructs image tokens, and text tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
import xarray as xr

from vlm_lens.engine.plan import Kinds, token_kinds
from vlm_lens.errors import InputError
from vlm_lens.model.probing import Probe
from vlm_lens.probes.on_server.reconstruction import MODALITIES, ReconstructionReducer, Sums
from vlm_lens.results.result import Result
from vlm_lens.sae.bound import SAE, coder_for, require_sae, site_for

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM
    from vlm_lens.model.run import Run


class Reconstruction(Probe):
    """An SAE's error and sparsity, over all image tokens and over all text tokens.

    The main array, `unexplained`, is the squared error over the squared distance of a modality's tokens from their
    mean: 0 is perfect, and 1 is no better than that mean. Beside it are `mse` (for each channel), `cosine`, `l0`
    (features that fire on a token), `silent` (the share that never fired), `tokens`, and each feature's `frequency`.

    Args:
        sae: From `vl.sae.load`.
        text: The kinds of token that count as text. The default leaves out the template, whose first token is often
            far larger than all others.
    """

    def __init__(self, sae: SAE, text: Kinds = "text") -> None:
        self.sae = require_sae(sae)
        self.text = token_kinds(text)
        if {"image", "all"} & set(self.text):
            raise InputError("`text` must leave out the image: 'text', or ('text', 'generated'), say.")

    def reducer(self, model: HookedVLM) -> ReconstructionReducer:
        coder = coder_for(model, self.sae)
        kinds = ("image", *self.text)
        return ReconstructionReducer(site_for(model, self.sae, kinds), kinds, coder)

    def present(self, state: Sums, run: Run) -> Result:
        sums = {name: value.cpu().double() for name, value in state.items()}
        count = sums["count"].masked_fill(sums["count"] == 0, torch.nan)
        variance = sums["squares"] - sums["sum"].square().sum(-1) / count
        varies = variance > 1e-12 * sums["squares"]
        frequency = sums["fired"] / count[:, None]
        values = {
            "unexplained": (sums["error"] / variance).where(varies, torch.nan),
            "mse": sums["error"] / count / sums["sum"].shape[1],
            "cosine": sums["cosine"] / count,
            "l0": frequency.sum(-1),
            "silent": (frequency == 0).double().mean(-1).where(count > 0, torch.nan),
            "tokens": sums["count"].long(),
        }
        arrays = {name: (("modality",), value.numpy()) for name, value in values.items()}
        data = xr.Dataset(
            {**arrays, "frequency": (("modality", "feature"), frequency.numpy())},
            {"modality": np.array(MODALITIES, dtype=object), "feature": np.arange(self.sae.width)},
        )
        return Result(
            "reconstruction", data, "unexplained", meta={"site": self.sae.site, "sae": self.sae.meta}
        )
