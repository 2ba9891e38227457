"""Least squares from streamed sums, and training on the KL divergence."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.head import Head
from vlm_lens.errors import TransportError
from vlm_lens.lens.on_server.affine import Affine

TUNING_BATCH = 128
TUNING_RATE = 0.3  # over the input's width, since a step of Adam moves every weight at once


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


def vocabulary_covariance(head: Head) -> Float[Tensor, "d d"]:
    """Of the unembedding's rows, with the final norm's gain folded in, up to a factor."""
    with torch.no_grad():
        eye = torch.eye(head.d_model, device=head.device)
        gain = (head.normalise(eye) - head.normalise(-eye)).diagonal()
        rows = head.rows()
        mean = torch.stack([chunk.float().sum(0) for chunk in rows.split(8192)]).sum(0) / len(rows)
        total = torch.zeros(len(gain), len(gain), device=rows.device)
        for chunk in rows.split(8192):
            centred = (chunk.float() - mean) * (gain / gain.abs().mean()).to(rows.device)
            total += centred.T @ centred
    return total / len(rows)


def whitening(covariance: Float[Tensor, "d d"], strength: float) -> Float[Tensor, "d d"]:
    """A strength of 1 evens out the directions of `covariance`, and 0 leaves them."""
    values, vectors = torch.linalg.eigh(covariance.double())
    scales = (values / values.mean()).clamp(min=1e-4) ** (-strength / 2)
    matrix: Tensor = (vectors * scales) @ vectors.T
    return matrix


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
    standard, begun = (x - parts["centre"]) / parts["spread"], start(x)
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
            if not loss.requires_grad:
                raise TransportError("'tuned' needs gradients, which this server doesn't give. Use 'ridge'.")
            weight.grad, bias.grad = torch.autograd.grad(loss, [weight, bias])
        optimiser.param_groups[0]["lr"] = TUNING_RATE / x.shape[1] * (1 - step / steps)
        optimiser.step()
    trained = {"weight": weight, "bias": bias}
    return Affine(**{**parts, **{name: parts[name] + scale * new.detach() for name, new in trained.items()}})
