"""Refusing NaN and infinity, at once or with one read from the device for a whole batch."""

from __future__ import annotations

import math

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.errors import NonFiniteError


def finite(x: Tensor, what: str) -> Tensor:
    """x itself, once it is known to be finite. The host waits for the device to say so."""
    # A sum is the cheapest witness. It may overflow by itself, so look properly before refusing.
    if not math.isfinite(x.sum().item()) and not x.isfinite().all():
        raise not_finite(what)
    return x


class FiniteCheck:
    """Keeps the extremes of activations on their device, until `verify` reads them all together."""

    def __init__(self) -> None:
        self._extremes: list[Tensor] = []
        self._names: list[tuple[str, str]] = []  # one for each extreme

    def watch(self, x: Float[Tensor, "batch ..."], what: str, ids: list[str]) -> None:
        """`ids` names the sample in each row."""
        if not x.numel():
            return
        within = tuple(range(1, x.ndim))
        with torch.no_grad():
            self._extremes += [x.amax(within), x.amin(within)]
        self._names += [(what, sample) for sample in ids] * 2

    def verify(self) -> None:
        """Raises `NonFiniteError` for the first that was watched and isn't finite."""
        extremes, self._extremes = self._extremes, []
        names, self._names = self._names, []
        if not extremes:
            return
        device = extremes[0].device
        sound = torch.cat([part.to(device) for part in extremes]).isfinite().tolist()
        if not all(sound):
            what, sample = names[sound.index(False)]
            raise not_finite(f"{what} for {sample}")


def not_finite(what: str) -> NonFiniteError:
    return NonFiniteError(
        f"{what} holds NaN or infinity. If the model is in float16, load it as bfloat16 or float32; "
        "otherwise check your edits and its weights."
    )
