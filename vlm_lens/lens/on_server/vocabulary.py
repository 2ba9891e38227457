"""The unembedding's rows: those of whole words, and their covariance."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.head import Head


def mean_rows(
    rows: Float[Tensor, "vocab d"], spellings: Sequence[Sequence[int]]
) -> Float[Tensor, "spelling d"]:
    """A row for each list of token ids, whose score is the mean of those tokens' scores."""
    return torch.stack([rows[list(ids)].float().mean(0) for ids in spellings])


def row_moments(
    rows: Float[Tensor, "vocab d"], scales: Float[Tensor, " d"]
) -> tuple[Float[Tensor, " d"], Float[Tensor, "d d"]]:
    """The rows' mean, and their covariance with each feature scaled, in the dtype and on the device of `scales`."""

    def moved(chunk: Tensor) -> Tensor:
        return chunk.to(scales.device).to(scales.dtype)  # in two steps, since MPS has no float64

    chunks = rows.split(2**15 // scales.element_size())
    mean = torch.stack([moved(chunk).sum(0) for chunk in chunks]).sum(0) / len(rows)
    scatter = scales.new_zeros(len(scales), len(scales))
    for chunk in chunks:
        centred = (moved(chunk) - mean) * scales
        scatter += centred.T @ centred
    return mean, scatter / len(rows)


def vocabulary_covariance(head: Head) -> Float[Tensor, "d d"]:
    """With the final norm's gain folded in, up to a factor."""
    eye = torch.eye(head.d_model, device=head.device)
    gain = (head.normalise(eye) - head.normalise(-eye)).diagonal()
    rows = head.rows()
    return row_moments(rows, (gain / gain.abs().mean()).to(rows.device, torch.float32))[1]


def whitening(covariance: Float[Tensor, "d d"], strength: float) -> Float[Tensor, "d d"]:
    """A strength of 1 evens out the directions of `covariance`, and 0 leaves them."""
    values, vectors = torch.linalg.eigh(covariance.double())
    scales = (values / values.mean()).clamp(min=1e-4) ** (-strength / 2)
    matrix: Tensor = (vectors * scales) @ vectors.T
    return matrix
