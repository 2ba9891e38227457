"""Linear CKA, with tokens as the data points.

CKA is the cosine between two centred Gram matrices, so all pairs of L layers cost L Gram matrices and one
matrix product.
"""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.errors import InputError


def cka(
    x: Float[Tensor, "token d"], y: Float[Tensor, "token e"], unbiased: bool = False
) -> Float[Tensor, ""]:
    """NaN where it isn't defined: constant input, fewer than 3 tokens, or fewer than 4 for `unbiased`."""
    x = torch.as_tensor(x)
    y = torch.as_tensor(y)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or not len(x):
        raise InputError(
            f"cka needs [token, d] twice, for the same tokens: got {tuple(x.shape)}, {tuple(y.shape)}."
        )
    with torch.autocast(x.device.type, enabled=False):
        dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
        return cka_matrix(torch.stack([gram(x.to(dtype)), gram(y.to(x.device, dtype))]), unbiased)[0, 1]


def gram(x: Float[Tensor, "token d"], robust: bool = False) -> Float[Tensor, "token token"]:
    """Up to a shift and a scale of x, which CKA ignores and which keep large activations within float32.

    `robust` shifts by the median, so that the other tokens keep their precision if outliers are dropped later.
    """
    x = x - (x.median(0).values if robust else x[:1])  # either makes constant input exactly zero
    x = x if robust else x - x.mean(0)
    x = x / x.abs().max().clamp(min=1e-30)
    return x @ x.T


def cka_matrix(
    grams: Float[Tensor, "layer token token"], unbiased: bool = False
) -> Float[Tensor, "layer layer"]:
    n = grams.shape[-1]
    if n < (4 if unbiased else 3):  # any two points lie alike, so they would always give 1
        return grams.new_full((len(grams), len(grams)), torch.nan)
    if unbiased:  # U-centring (Szekely and Rizzo), whose inner product is the unbiased HSIC
        hollow = 1 - torch.eye(n, dtype=grams.dtype, device=grams.device)
        sums = (grams * hollow).sum(-1, keepdim=True)
        centred = (
            grams - (sums + sums.mT) / (n - 2) + sums.sum(1, keepdim=True) / (n - 1) / (n - 2)
        ) * hollow
    else:
        means = grams.mean(-1, keepdim=True)
        centred = grams - means - means.mT + means.mean(1, keepdim=True)
    flat = centred.flatten(1)
    flat = flat / flat.abs().amax(-1, keepdim=True)
    products = flat @ flat.T
    lengths = products.diagonal().sqrt()
    return products / lengths / lengths[:, None]
