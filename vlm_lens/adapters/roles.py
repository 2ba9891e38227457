"""From where each speaker's words lie in the text, to the role of every token."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.adapters.prompts import Span
from vlm_lens.adapters.tokens import TEMPLATE
from vlm_lens.errors import InputError


def token_roles(
    tokenizer: Any,
    text: str,
    spans: list[Span],
    ids: Int[Tensor, " pos"],
    placeholder: str,
    pictures: list[tuple[int, int]],
) -> Int[Tensor, " pos"]:
    """Roles for `ids`, which are `text` with each `placeholder` written out as the positions in `pictures`.

    Processors write words of their own around a picture, so each stretch between two is aligned by itself.
    """
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = torch.tensor(plain["offset_mapping"]).reshape(-1, 2)
    known = torch.full((len(offsets),), TEMPLATE)
    for start, end, role in spans:
        known[(offsets[:, 0] < end) & (offsets[:, 1] > start)] = role
    marks = [found.span() for found in re.finditer(re.escape(placeholder), text)] if pictures else []
    if len(marks) != len(pictures):
        raise InputError(
            f"The chat template wrote {len(marks)} {placeholder} for {len(pictures)} picture(s)."
        )
    cuts = [(int((offsets[:, 1] <= start).sum()), int((offsets[:, 0] < end).sum())) for start, end in marks]
    roles = torch.full_like(ids, TEMPLATE)
    for ours, theirs in zip(_between(cuts), _between(pictures), strict=True):
        for source, target, length in _matches(plain["input_ids"][ours], ids[theirs].tolist()):
            roles[theirs][target : target + length] = known[ours][source : source + length]
    return roles


def _between(cuts: list[tuple[int, int]]) -> list[slice]:
    edges = [0, *(edge for cut in cuts for edge in cut), None]
    return [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _matches(a: list[int], b: list[int]) -> Sequence[tuple[int, int, int]]:
    """Runs that two lists share, earliest first. Unless tokens merged at an edge, all of a is one run in b."""
    if (start := "".join(map(chr, b)).find("".join(map(chr, a)))) >= 0:
        return [(0, start, len(a))]
    return SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
