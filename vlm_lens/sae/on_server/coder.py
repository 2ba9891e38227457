"""Encoding and decoding, for the architectures whose encoder is one matrix."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.errors import InputError

Rows = Float[Tensor, "token d"]
Features = Float[Tensor, "token feature"]
EPSILON = 1e-5  # of SAELens's layer norm


class Coder:
    """An SAE's weights in float32, and as `rule` all else that shapes its features. Heads lie side by side."""

    parts: dict[str, Tensor]
    rule: str
    normalisation: str

    @property
    def readers(self) -> Float[Tensor, "feature d"]:
        """The directions along which the features read, or failing an encoder matrix those that they write."""
        return self.parts["weight" if "weight" in self.parts else "directions"]

    @property
    def width(self) -> int:
        """How many features `encode` gives."""
        return len(self.parts["directions"])

    def encode(self, x: Rows) -> Features:
        raise NotImplementedError

    def decode(self, features: Features, x: Rows) -> Rows:
        """`x` is what was encoded. An SAE that normalises its input takes its scale from there."""
        raise NotImplementedError

    def normalise(self, x: Rows) -> tuple[Rows, Tensor | float, Tensor | float]:
        """What the encoder sees, and the scale and shift that undo it."""
        if self.normalisation == "layer_norm":
            spread, mean = torch.std_mean(x, -1, keepdim=True)
            return (x - mean) / (spread + EPSILON), spread, mean
        if self.normalisation == "constant_norm_rescale":
            scale = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
            scale = scale.masked_fill(scale == 0, 1)
            return x / scale, scale, 0.0
        return x, 1.0, 0.0

    def only(self, chosen: Int[Tensor, " feature"]) -> Coder:
        """These features alone. Its reconstruction lacks the others, but a change to one moves it just as far."""
        raise NotImplementedError

    def encoder(self) -> Coder:
        """Without what only `decode` needs, which a server then isn't sent."""
        return self


class MatrixCoder(Coder):
    """`parts` has `weight` [feature, d], `bias`, `centre`, `directions` [feature, d] and `offset`; and may have:

    threshold   JumpReLU's
    gain        of the pre-activations; in a gated SAE, of the magnitudes before their bias
    gate        the bias of a gated SAE's gate
    kept        which features to give, where all must be computed since they compete for the top k
    """

    def __init__(
        self, parts: dict[str, Tensor], normalisation: str, k: int | None = None, signed: bool = False
    ) -> None:
        self.parts = parts
        self.normalisation = normalisation
        self.k = k
        self.signed = signed
        self.rule = f"{normalisation} {k} {signed}"

    @property
    def width(self) -> int:
        return len(self.parts.get("kept", self.parts["weight"]))

    def encode(self, x: Rows) -> Features:
        parts = self._parts_on(x.device)
        if x.shape[-1] != len(parts["centre"]):
            raise InputError(f"This SAE reads {len(parts['centre'])} channels, and got {x.shape[-1]}.")
        with torch.autocast(x.device.type, enabled=False):
            product = (self.normalise(x.float())[0] - parts["centre"]) @ parts["weight"].T
        if "gate" in parts:
            return (product * parts["gain"] + parts["bias"]).relu() * (product + parts["gate"] > 0)
        before = (product + parts["bias"]) * parts.get("gain", 1)
        if self.k is None:
            return before.relu() * (before > parts.get("threshold", 0))
        best = (before.abs() if self.signed else before).topk(self.k, sorted=False).indices
        values = before.gather(-1, best)
        features = torch.zeros_like(before).scatter(-1, best, values if self.signed else values.relu())
        return features[..., parts["kept"]] if "kept" in parts else features

    def decode(self, features: Features, x: Rows) -> Rows:
        parts = self._parts_on(x.device)
        _, scale, shift = self.normalise(x.float())
        with torch.autocast(x.device.type, enabled=False):
            return (features.float() @ parts["directions"] + parts["offset"]) * scale + shift

    def only(self, chosen: Int[Tensor, " feature"]) -> Coder:
        chosen = chosen.to(self.parts["weight"].device)
        if self.k is None:
            whole = ("centre", "offset")
            return self._with({name: x if name in whole else x[chosen] for name, x in self.parts.items()})
        return self._with({**self.parts, "kept": chosen, "directions": self.parts["directions"][chosen]})

    def encoder(self) -> Coder:
        return self._with({name: x for name, x in self.parts.items() if name != "directions"})

    def _with(self, parts: dict[str, Tensor]) -> MatrixCoder:
        return MatrixCoder(parts, self.normalisation, self.k, self.signed)

    def _parts_on(self, device: torch.device) -> dict[str, Tensor]:
        """They stay there, since moving an SAE for each sample would cost more than running it."""
        if self.parts["weight"].device != device:
            self.parts = {name: part.to(device) for name, part in self.parts.items()}
        return self.parts
