"""Labelled pixels in the sparse form that the search reads."""

from __future__ import annotations

import math

import torch
from jaxtyping import Float, Real
from torch import Tensor

from vlm_lens.errors import InputError


class Labels:
    """The non-zero entries of `labelled[patch, concept]`, ordered by concept, in float64.

    Entries `starts[c]` to `starts[c + 1]` are concept c's. `total` includes its missed pixels.
    Raises InputError for counts that can't be pixels.
    """

    def __init__(
        self,
        labelled: Real[Tensor, "patch concept"],
        area: Real[Tensor, " patch"],
        missed: Real[Tensor, " concept"] | None,
        device: torch.device,
    ) -> None:
        concepts = labelled.shape[1]
        patch, concept, pixels = nonzero_entries(labelled, device)
        area = area.to(device).double()
        missed = area.new_zeros(concepts) if missed is None else missed.to(device).double()
        for name, counts in (("labelled", pixels), ("area", area), ("missed", missed)):
            if not bool((counts.isfinite() & (counts >= 0)).all()):
                raise InputError(f"`{name}` holds a negative or non-finite value. It must count pixels.")
        # Fractional counts may overshoot by rounding.
        if bool((pixels > area[patch] * 1.0001).any()):
            raise InputError("A patch has more labelled pixels than area. Give both in the same unit.")

        largest = float(area.sum() + missed.sum())
        self.area = _exactly_summable(area, largest)
        pixels = torch.minimum(_exactly_summable(pixels, largest), self.area[patch])
        kept = pixels.nonzero()[:, 0]
        kept = kept[concept[kept].argsort(stable=True)]
        self.patch = patch[kept]
        self.concept = concept[kept]
        self.pixels = pixels[kept]
        self.total = _exactly_summable(missed, largest).index_add(0, self.concept, self.pixels)
        sizes = torch.bincount(self.concept, minlength=concepts)
        self.present = sizes > 0
        self.starts: list[int] = [0, *sizes.cumsum(0).tolist()]


def nonzero_entries(
    labelled: Real[Tensor, "patch concept"], device: torch.device
) -> tuple[Tensor, Tensor, Float[Tensor, " entry"]]:
    """The patch, concept and float64 pixels of each entry of a dense or sparse table."""
    if labelled.layout == torch.strided:
        patch, concept = labelled.nonzero(as_tuple=True)
        pixels = labelled[patch, concept]
    else:
        sparse = labelled.to_sparse_coo().coalesce()
        (patch, concept) = sparse.indices()
        pixels = sparse.values()
    return patch.to(device), concept.to(device), pixels.to(device).double()


def float64_device(device: torch.device) -> torch.device:
    """Where to count for tensors on `device`: MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _exactly_summable(counts: Tensor, largest: float) -> Tensor:
    """Round to a grid so fine that whole numbers stay, and on which float64 sums have no rounding.

    Equal IoUs then compare equal in whatever order their pixels were added.
    """
    step: float = 2.0 ** (math.frexp(largest)[1] - 51)
    return (counts / step).round_().mul_(step)
