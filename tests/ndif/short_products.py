"""Makes large matrix products on the CPU cheap, for rehearsals that measure memory on random weights.

Each product sums over only its first few terms. Every tensor keeps its shape, its dtype and its lifetime, and the
numbers mean nothing.
"""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch.nn import functional

TERMS = 8
LARGE = 2**28  # multiplications
# Sums over a few photos' patches and the search's products have a shorter side. They stay whole, since a regression
# and the search's bounds need numbers that agree.
WIDE = 1100


def shorten_products():
    """In every thread of this process, until the returned stack is closed."""
    stack = ExitStack()
    library = torch.library.Library("aten", "IMPL")
    stack.callback(library._destroy)
    library.impl("mm", _mm, "CPU")
    library.impl("addmm", _addmm, "CPU")
    library.impl("bmm", _bmm, "CPU")
    attend = partial(_attend, functional.scaled_dot_product_attention)
    stack.enter_context(patch.object(functional, "scaled_dot_product_attention", attend))
    stack.enter_context(patch.object(functional, "conv2d", partial(_convolve, functional.conv2d)))
    return stack


def _mm(a, b):
    out = a.new_empty(len(a), b.shape[1])
    return _multiply(a, b, out) if min(b.shape) >= WIDE else torch.mm(a, b, out=out)


def _addmm(bias, a, b, beta=1, alpha=1):
    return _mm(a, b).mul_(alpha).add_(bias, alpha=beta)


def _bmm(a, b):
    out = a.new_empty(*a.shape[:2], b.shape[2])
    for one, other, part in zip(a, b, out, strict=True):
        _multiply(one, other, part)
    return out


def _multiply(a, b, out):
    """Many processors have no fast half precision, so it goes through float32, a few rows at a time."""
    if a.numel() * b.shape[1] < LARGE:
        return torch.mm(a, b, out=out)
    wide = torch.promote_types(a.dtype, torch.float32)
    b = b[:TERMS].to(wide)
    step = max(2**20 // b.shape[1], 1)
    for rows, part in zip(a[:, :TERMS].to(wide).split(step), out.split(step), strict=True):
        part.copy_(torch.mm(rows, b, out=b.new_empty(part.shape)))
    return out


def _convolve(kernel, x, weight, bias, *settings):
    """Whole, but in float32."""
    bias = None if bias is None else bias.float()
    with torch.autocast("cpu", enabled=False):
        return kernel(x.float(), weight.float(), bias, *settings).to(weight.dtype)


def _attend(kernel, query, key, value, attn_mask=None, **options):
    if attn_mask is None and not options.get("is_causal") and query.numel() * key.shape[-2] >= LARGE:
        key = key[..., :TERMS, :]
        value = value[..., :TERMS, :]
    return kernel(query, key, value, attn_mask, **options)
