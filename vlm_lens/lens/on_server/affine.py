"""One site's map, and the two ways to find one: least squares, and training on the KL divergence."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.head import Head

PARTS = ("centre", "spread", "down", "weight", "bias")
TUNING_BATCH = 128
TUNING_RATE = 0.3  # over the input's width, since a step of Adam moves every weight at once


class Affine:
    """x -> ((x - centre) / spread) @ down.T @ weight.T + bias. A missing part does nothing.

    The input's centre and spread stay apart from the weight, so that rounding the weight or cutting its rank
    isn't ruled by a few massive channels.
    """

    def __init__(self, **parts: Tensor) -> None:
        self.parts = parts

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor], prefix: str) -> Affine:
        """From those that are named PREFIX/PART."""
        return Affine(**{part: tensors[key] for part in PARTS if (key := f"{prefix}/{part}") in tensors})

    def __call__(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_model"]:
        parts = {name: part.to(x.device, torch.float32) for name, part in self.parts.items()}
        with torch.autocast(x.device.type, enabled=False):
            x = (x.float() - parts.get("centre", 0.0)) / parts.get("spread", 1.0)
            for name in ("down", "weight"):
                if name in parts:
                    x = x @ parts[name].T
            return x + parts.get("bias", 0.0)

    def to(self, device: torch.device) -> Affine:
        return Affine(**{name: part.to(device) for name, part in self.parts.items()})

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

    def principal(self, covariance: Float[Tensor, "d_in d_in"], rank: int) -> Affine:
        """This map, projected onto the directions along which it spreads inputs of that covariance the most.

        For a fitted map, whose centre is those inputs' mean. No map of that rank is nearer to it on them.
        """
        weight = self.parts["weight"].to(covariance)
        if rank >= min(weight.shape):
            return self
        unscaled = weight / self.parts["spread"].to(covariance)
        directions = torch.linalg.eigh(unscaled @ covariance @ unscaled.T)[1][:, -rank:].flip(1)
        # An eigenvector's sign differs between devices, and the file shouldn't.
        directions *= directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
        return Affine(**{**self.parts, "weight": directions.float(), "down": (directions.T @ weight).float()})

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}={list(part.shape)}" for name, part in self.parts.items())
        return f"Affine({shapes or 'identity'})"


def ridge(
    count: Float[Tensor, ""],
    mean: Float[Tensor, " d_in"],
    gram: Float[Tensor, "d_in d_in"],
    cross: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"],
    penalty: float,
    per_feature: bool = False,
) -> Affine:
    """`gram` and `cross` are centred sums. The penalty is a share of gram's diagonal, or of its mean."""
    diagonal = gram.diagonal().clamp(min=1e-10 * float(gram.diagonal().mean()))  # for constant features
    weights = diagonal if per_feature else diagonal.mean().expand_as(diagonal)
    solution = torch.linalg.solve(gram + penalty * torch.diag(weights), cross)
    spread = (diagonal / count).sqrt()
    parts = {"centre": mean, "spread": spread, "weight": solution.T * spread, "bias": bias}
    return Affine(**{name: part.float() for name, part in parts.items()})


def tune(
    start: Affine,
    x: Float[Tensor, "patch d_in"],
    final: Float[Tensor, "patch d"],
    head: Head,
    steps: int,
    seed: int,
) -> Affine:
    """Trains a correction to `start` on KL(the patch's final distribution, the lens's), with Adam."""
    parts = {name: part.to(x.device) for name, part in start.parts.items()}
    standard = (x - parts["centre"]) / parts["spread"]
    begun = start(x)
    scale = final.square().mean(-1).sqrt().median()
    weight, bias = (torch.zeros_like(parts[name], requires_grad=True) for name in ("weight", "bias"))
    optimiser = torch.optim.Adam([weight, bias])
    generator = torch.Generator().manual_seed(seed % 2**63)
    for step in range(steps):
        rows = torch.randperm(len(x), generator=generator)[:TUNING_BATCH].to(x.device)
        with torch.no_grad():
            target = head.unembed(final[rows]).softmax(-1)
        with torch.enable_grad():
            moved = begun[rows] + scale * (standard[rows] @ weight.T + bias)
            loss = torch.nn.functional.cross_entropy(head.unembed(moved), target)
            weight.grad, bias.grad = torch.autograd.grad(loss, [weight, bias])
        optimiser.param_groups[0]["lr"] = TUNING_RATE / x.shape[1] * (1 - step / steps)
        optimiser.step()
    trained = {"weight": weight, "bias": bias}
    return Affine(**{**parts, **{name: parts[name] + scale * new.detach() for name, new in trained.items()}})
