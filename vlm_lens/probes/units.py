"""The units that a probe follows: a site's channels, directions in it, or an SAE's features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_lens.errors import InputError, SiteError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.probes.on_server.units import Channels, Projections
from vlm_lens.sae.bound import SAE, coder_for, unit_numbers


class Units:
    """`source` is an SAE or a site's name. `chosen` has numbers, or {name: direction}, or is None for all."""

    def __init__(self, source: SAE | str, chosen: Any) -> None:
        if not isinstance(source, SAE | str):
            raise InputError(f"Give one site's name, or what vl.sae.load returns, not {source!r:.60}.")
        if isinstance(source, SAE) and isinstance(chosen, Mapping):
            raise InputError(
                "An SAE's features are given by number. For directions, name the site in its place."
            )
        self.sae = source if isinstance(source, SAE) else None
        self.site = source.site if isinstance(source, SAE) else source
        self.directions = _unit_vectors(chosen) if isinstance(chosen, Mapping) else None
        self.chosen = [str(name) for name in chosen] if isinstance(chosen, Mapping) else chosen
        if isinstance(chosen, Tensor):
            self.chosen = chosen.tolist()

    @property
    def noun(self) -> str:
        if self.sae or self.directions is not None:
            return "feature" if self.sae else "direction"
        return "neuron" if ".mlp." in self.site else "channel"

    def labels(self, model: HookedVLM) -> list[Any]:
        if self.directions is not None:
            return list(self.chosen)
        count = self.sae.width if self.sae else self._width(model)
        return list(range(count)) if self.chosen is None else unit_numbers(self.chosen, count, self.noun)

    def encoder(self, model: HookedVLM) -> Any:
        """What gives their activations, beside the model."""
        if self.directions is not None:
            if (given := self.directions.shape[1]) != (width := self._width(model)):
                raise InputError(f"The directions have {given} channels, and {self.site} has {width}.")
            return Projections(self.directions)
        labels = self.labels(model)
        chosen = None if self.chosen is None else labels
        return coder_for(model, self.sae, chosen).encoder() if self.sae else Channels(chosen)

    def written(self, model: HookedVLM) -> Tensor:
        """The direction that each adds to its site, or for channels their numbers."""
        if self.directions is not None:
            return self.directions
        numbers = torch.tensor(self.labels(model))
        return self.sae.directions.cpu()[numbers] if self.sae else numbers

    def coords(self, model: HookedVLM) -> dict[str, Any]:
        labels = np.array(self.labels(model), dtype=int if self.directions is None else object)
        return {"unit": labels, "site": np.array(self.site, dtype=object)}

    def meta(self) -> dict[str, Any]:
        return {"units": self.noun, **({"sae": self.sae.meta} if self.sae else {})}

    def _width(self, model: HookedVLM) -> int:
        site = model.sites[self.site]
        if site.heads or not site.width:
            raise SiteError(f"{site.name} is split by head. Choose a site such as blocks.0.mlp.hook_post.")
        return site.width

    def __repr__(self) -> str:
        chosen = "all" if self.chosen is None else np.atleast_1d(self.chosen).tolist()
        return f"{self.noun}s {chosen} of {self.sae or self.site}"


def _unit_vectors(named: Mapping[Any, Any]) -> Tensor:
    try:
        vectors = torch.stack([torch.as_tensor(one).detach().cpu().double() for one in named.values()])
    except (TypeError, ValueError, RuntimeError):
        vectors = torch.empty(0)
    if vectors.ndim != 2 or len(set(map(str, named))) < len(named):
        raise InputError("Give directions as {name: vector}, each with its own name and all of one length.")
    lengths = vectors.norm(dim=-1, keepdim=True)
    if not (lengths.isfinite() & (lengths > 0)).all():
        raise InputError("A direction must be finite, and not all zeros.")
    scaled: Tensor = vectors / lengths
    return scaled.float()
