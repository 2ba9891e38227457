"""Heads that hold their own vocabulary: a copy of the model's, or a random one.

A sandbox copies every argument and result of the model's modules between processes, and a search would send it
terabytes. These heads call no module once they are made.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.head import Head
from vlm_lens.lens.on_server.vocabulary import row_moments
from vlm_lens.stats.search.labels import float64_device

SPARE = 8  # columns of ones. Log-probabilities need one, and half-precision products are fastest in eights.
BLOCK = 4096


class Unembedding:
    """An output layer. `table` has its rows and then ones, so that both kinds of score read views of it."""

    def __init__(self, table: Float[Tensor, "vocab wider"], bias: Float[Tensor, " vocab"] | None) -> None:
        self.table = table
        self.bias = bias

    def __call__(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token vocab"]:
        padded = torch.nn.functional.pad(x.to(self.table), (0, SPARE))
        return torch.nn.functional.linear(padded, self.table, self.bias)


class PlainNorm:
    """An RMS norm or a layer norm, with the gain, bias and epsilon that a few calls of `head.normalise` show."""

    def __init__(self, head: Head) -> None:
        signs = 1.0 - 2 * (torch.arange(head.d_model, device=head.device) % 2)
        large = 2.0**14
        small = 2.0**-10
        found = head.normalise(torch.stack([0 * signs, large * signs, small * signs, large + 0 * signs]))
        self.bias = found[0]
        at_large, at_small, at_constant = found[1:] - self.bias
        self.gain = at_large * signs
        self.centres = bool(at_constant.norm() < at_large.norm() / 2)
        shrunk = float(at_small.double().norm() / at_large.double().norm().clamp(min=1e-30))
        self.eps = max(0.0, small**2 * (1 / max(shrunk, 1e-30) ** 2 - 1))

    def __call__(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        if self.centres:
            x = x - x.mean(-1, keepdim=True)
        return torch.addcmul(self.bias, x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt(), self.gain)


def copy_head(head: Head) -> Head:
    """The same head, which frees its vocabulary when it is dropped."""
    d = head.d_model
    if head.weight is not None:
        table = torch.nn.functional.pad(head.weight.detach(), (0, SPARE), value=1)
        return _with_table(head, head.norm, table, getattr(head.project, "bias", None))
    bias = head.project(torch.zeros(1, d, dtype=head.dtype, device=head.device)).detach()[0]
    table = bias.new_ones(len(bias), d + SPARE)
    basis = torch.eye(d, dtype=head.dtype, device=head.device)
    for columns, units in zip(table[:, :d].split(256, dim=1), basis.split(256), strict=True):
        columns.copy_((head.project(units).detach() - bias).T)
    return _with_table(head, _stand_in_for_norm(head), table, bias)


def random_head(head: Head, seed: int) -> Head:
    """The model's final norm before Gaussian items with its vocabulary's size, mean and covariance."""
    own = copy_head(head)
    own.project.bias = None
    rows = own.rows()
    device = float64_device(rows.device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        mean, covariance = row_moments(rows, torch.ones(rows.shape[1], dtype=torch.float64, device=device))
        values, vectors = torch.linalg.eigh(covariance)
        # The symmetric root doesn't depend on the signs of the eigenvectors, which differ between devices.
        root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
        generator = torch.Generator().manual_seed(seed)
        for part in rows.split(BLOCK):
            part.copy_(torch.randn(part.shape, generator=generator).to(root) @ root + mean)
    return own


def rows_and_one(head: Head) -> Float[Tensor, "vocab wider"]:
    """The unembedding with a last column of ones. Only a head from this file gives it without a copy."""
    own = head if hasattr(head.project, "table") else copy_head(head)
    table: Tensor = own.project.table
    return table[:, : head.d_model + 1]


def _with_table(head: Head, norm: Any, table: Float[Tensor, "vocab wider"], bias: Tensor | None) -> Head:
    rows = table[:, : head.d_model]
    return Head(norm, Unembedding(table, bias), head.softcap, head.d_model, head.dtype, head.device, rows)


def _stand_in_for_norm(head: Head) -> Any:
    """A `PlainNorm` if it gives the model's own values, on inputs of many sizes; or else the model's norm."""
    plain = PlainNorm(head)
    noise = 0.5 + torch.randn(7, head.d_model, generator=torch.Generator().manual_seed(0))
    x = (noise * torch.logspace(-2, 4, len(noise))[:, None]).to(head.device)
    expected = head.normalise(x)
    agrees = ((plain(x) - expected).norm(dim=1) <= 1e-6 * expected.norm(dim=1)).all()
    return plain if agrees else head.norm
