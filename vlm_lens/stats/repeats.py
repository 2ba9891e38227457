"""What photos with several samples add to the standard error of a mean, gathered mergeably.

With N samples of G photos, the cluster-robust variance of the mean is G / (G - 1) * S / N², where S sums the
squares of each photo's total deviation from the mean. S is the samples' own summed squares, which their moments
hold, plus the product of the deviations of every two samples of one photo. A `Repeats` gathers those products:

    waiting    by photo, oldest first: the moments of its samples so far, while more of them may come
    pairs      by field: what the finished photos add (see `_pairs_of`)
    forgotten  photos that were finished to bound the memory, though more of their samples might come
    split      whether more did, so that S is unknown
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.stats.moments import merge_fields, merge_moments, pad_alike

Repeats = dict[str, Any]  # plain, as it comes back from servers
Fields = dict[str, Float[Tensor, "3 ..."]]  # moments by name

REPEATS = " repeats"  # its key in a state, beside the fields' moments
MOST_WAITING_BYTES = 256_000_000  # of one state, where the photos' numbers of samples aren't known
FIELD_BYTES = 500  # what Python and torch need to hold a tensor


def no_repeats() -> Repeats:
    return {"waiting": {}, "pairs": {}, "forgotten": set(), "split": False}


def add_sample(repeats: Repeats, photo: str, fields: Fields, expected: int | None) -> None:
    """`expected` is how many samples the photo has in all, if that is known."""
    _add_photo(repeats, photo, {"fields": fields, "seen": 1, "expected": expected})


def merge_repeats(a: Repeats, b: Repeats) -> Repeats:
    """What one pass over the samples of `a` and then those of `b` would give."""
    seen_in_a = a["forgotten"] | a["waiting"].keys()
    merged = {
        "waiting": dict(a["waiting"]),
        "pairs": dict(a["pairs"]),
        "forgotten": a["forgotten"] | b["forgotten"],
        "split": a["split"] or b["split"] or not seen_in_a.isdisjoint(b["forgotten"]),
    }
    for name, pairs in b["pairs"].items():
        _add_pairs(merged, name, pairs)
    for photo, entry in b["waiting"].items():
        _add_photo(merged, photo, entry)
    return merged


def error_over_photos(moments: Float[Tensor, "3 ..."], repeats: Repeats, name: str) -> Float[Tensor, "..."]:
    """The standard error of the field's mean. It is NaN from a single photo, and where photos were split."""
    pairs = repeats["pairs"].get(name, moments.new_zeros(4, *moments.shape[1:]))
    for entry in repeats["waiting"].values():
        if entry["seen"] > 1 and name in entry["fields"]:
            pairs = _merge_pairs(pairs, _pairs_of(entry["fields"][name]))
    count, mean, squares = moments
    weight, pairs_mean, products, later = pad_alike([pairs, moments], 0)[0]
    summed = (squares + products + weight * (pairs_mean - mean) ** 2).clamp(min=0)
    photos = count - later
    error: Tensor = (summed / (photos - 1) / photos).sqrt() * (photos / count)
    return error.masked_fill((photos < 2) | repeats["split"], torch.nan)


def _add_photo(repeats: Repeats, photo: str, entry: dict[str, Any]) -> None:
    waiting = repeats["waiting"]
    repeats["split"] |= photo in repeats["forgotten"]
    if earlier := waiting.pop(photo, None):
        fields = merge_fields(earlier["fields"], entry["fields"])
        entry = {**entry, "fields": fields, "seen": earlier["seen"] + entry["seen"]}
    if entry["seen"] == entry["expected"]:
        _finish(repeats, entry)
        return
    waiting[photo] = entry
    size = sum(moments.nbytes + FIELD_BYTES for moments in entry["fields"].values())
    while entry["expected"] is None and len(waiting) > max(MOST_WAITING_BYTES // size, 1):
        oldest = next(iter(waiting))
        repeats["forgotten"].add(oldest)
        _finish(repeats, waiting.pop(oldest))


def _finish(repeats: Repeats, entry: dict[str, Any]) -> None:
    if entry["seen"] > 1:
        for name, moments in entry["fields"].items():
            _add_pairs(repeats, name, _pairs_of(moments))


def _add_pairs(repeats: Repeats, name: str, pairs: Float[Tensor, "4 ..."]) -> None:
    known = repeats["pairs"]
    known[name] = _merge_pairs(known[name], pairs) if name in known else pairs


def _pairs_of(photo: Float[Tensor, "3 ..."]) -> Float[Tensor, "4 ..."]:
    """The moments of a photo's ordered pairs of samples, and then how many samples follow its first.

    About any point m, the n(n - 1) products of deviations sum to n(n - 1)(mean - m)² less the photo's own
    squares. That is the form of summed squares about m, so Chan's update merges them too.
    """
    count, mean, squares = photo
    later = (count - 1).clamp(min=0)
    return torch.stack([count * later, mean, -squares, later])


def _merge_pairs(a: Float[Tensor, "4 ..."], b: Float[Tensor, "4 ..."]) -> Float[Tensor, "4 ..."]:
    a, b = pad_alike([a, b], 0)
    return torch.cat([merge_moments(a[:3], b[:3]), a[3:] + b[3:]])
