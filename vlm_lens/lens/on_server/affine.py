"""One site's transport, as plain tensors."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

PARTS = ("centre", "spread", "down", "weight", "bias")


class Affine:
    """x -> ((x - centre) / spread) @ down.T @ weight.T + bias. A missing part does nothing.

    The input's centre and spread stay apart from the weight, so that rounding the weight or cutting its rank
    isn't ruled by a few massive channels.
    """

    def __init__(self, **parts: Tensor) -> None:
        self.parts = parts

    def __call__(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_model"]:
        parts = {name: part.to(x.device, torch.float32) for name, part in self.parts.items()}
        with torch.autocast(x.device.type, enabled=False):
            x = (x.float() - parts.get("centre", 0.0)) / parts.get("spread", 1.0)
            for name in ("down", "weight"):
                if name in parts:
                    x = x @ parts[name].T
            return x + parts.get("bias", 0.0)

    def then(self, matrix: Float[Tensor, "d_out d_model"]) -> Affine:
        """This map, followed by a linear one."""
        moved = {name: (matrix.double() @ self.parts[name].double()).float() for name in ("weight", "bias")}
        return Affine(**{**self.parts, **moved})

    def low_rank(self, rank: int) -> Affine:
        """The nearest map of this rank for standardised inputs. It sends the centre to the same place."""
        if "weight" not in self.parts:
            return self
        weight = self.parts["weight"].float()
        if rank >= min(weight.shape):
            return self
        if "down" in self.parts:
            weight = weight @ self.parts["down"].float()
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        root = values[:rank].sqrt()
        return Affine(**{**self.parts, "weight": left[:, :rank] * root, "down": root[:, None] * right[:rank]})

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(part.shape)}" for name, part in self.parts.items())
        return f"Affine({shapes or 'identity'})"
