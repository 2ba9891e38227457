"""The model's own way from a final state to words."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

ROWS_AT_ONCE = 4096  # of the unembedding, in float32


class Head:
    """Calls the final norm and the output layer, and reads no weight unless it is given: sandboxes have none."""

    def __init__(
        self,
        norm: Any,
        project: Any,
        softcap: float | None,
        d_model: int,
        dtype: torch.dtype,
        device: torch.device,
        weight: Float[Tensor, "vocab d"] | None = None,
        find: Any = None,
    ) -> None:
        self.norm = norm
        self.project = project
        self.softcap = softcap
        self.find = find
        self.d_model = d_model
        self.dtype = dtype
        self.device = device
        self.weight = weight

    def normalise(self, h: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        """The final norm, in float32."""
        normed: Tensor = self.norm(h.to(self.device, torch.float32))
        return normed.float().to(h.device)

    def unembed(self, h: Float[Tensor, "*token d"]) -> Float[Tensor, "*token vocab"]:
        """The model's logits, with any soft cap, in float32.

        Half precision would round a logit near 30 to a multiple of 1/8, so the product is taken in float32 too,
        wherever the output layer's weight can be read.
        """
        if h.ndim == 1:  # bitsandbytes takes no bare vector
            return self.unembed(h[None])[0]
        if self.weight is None or self.dtype.itemsize >= 4:
            logits: Tensor = self._in_own_precision(h)
        else:
            logits = self._in_float32(h, self.weight)
        logits = logits.to(h.device)
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def _in_own_precision(self, h: Float[Tensor, "*token d"]) -> Float[Tensor, "*token vocab"]:
        logits: Tensor = self.project(self.norm(h.to(self.device, self.dtype)))
        return logits.float()

    def _in_float32(self, h: Float[Tensor, "*token d"], weight: Tensor) -> Float[Tensor, "*token vocab"]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            normed = self.normalise(h.to(self.device))
            logits = normed.new_empty(*h.shape[:-1], len(weight))
            for start in range(0, len(weight), ROWS_AT_ONCE):
                rows = weight[start : start + ROWS_AT_ONCE].float()
                logits[..., start : start + ROWS_AT_ONCE] = normed @ rows.T
            if (bias := getattr(self.project, "bias", None)) is not None:
                logits += bias
        if not (h.requires_grad and torch.is_grad_enabled()):
            return logits
        # The gradient goes through the model's own layer, or autograd would keep a float32 copy of the weight.
        rounded = self._in_own_precision(h)
        return logits + (rounded - rounded.detach())

    def call(self, path: str, x: Tensor) -> Tensor:
        """Another of the model's modules, which `find` gives by its path, applied to x; as float32."""
        result: Tensor = self.find(path)(x.to(self.dtype))
        return result.float()

    def rows(self, ids: Int[Tensor, " item"] | None = None) -> Float[Tensor, "item d"]:
        """Rows of the unembedding in the model's own dtype, which holds them exactly; all by default."""
        if self.weight is not None:
            return self.weight.detach() if ids is None else self.weight.detach()[ids.to(self.weight.device)]
        chosen = slice(None) if ids is None else ids.to(self.device)
        zero = torch.zeros(1, self.d_model, dtype=self.dtype, device=self.device)
        bias = self.project(zero).detach()[:, chosen]
        rows: Tensor = bias.new_empty(bias.shape[1], self.d_model)  # filled in place: it can take GBs
        basis = torch.eye(self.d_model, dtype=self.dtype, device=self.device)
        for columns, units in zip(rows.split(256, dim=1), basis.split(256), strict=True):
            columns.copy_((self.project(units).detach()[:, chosen] - bias).T)
        return rows
