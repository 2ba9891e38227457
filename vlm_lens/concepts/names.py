"""The vocabulary items that spell a concept's own name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.errors import InputError
from vlm_lens.lens.words import word_ids

# COCO's bookkeeping, as in "tree-merged", "sky-other-merged" and "door-stuff".
SUFFIXES = re.compile(r"(-(merged|other|stuff))+$")


def name_tokens(tokenizer: Any, concepts: Sequence[str], vocabulary: int) -> Int[Tensor, "concept k"]:
    """Each concept's items, padded with -1."""
    found = [sorted(id for id in _items(tokenizer, name) if id < vocabulary) for name in concepts]
    most = max(1, *map(len, found))
    return torch.tensor([ids + [-1] * (most - len(ids)) for ids in found])


def spoken(name: str) -> str:
    """As a question has it: "sky" for "sky-other-merged", and "brick wall" for "wall-brick"."""
    name = re.sub(r"^(wall|floor)-(\w+)$", r"\2 \1", SUFFIXES.sub("", name))
    return re.sub(r"[_-]+", " ", name)


def _items(tokenizer: Any, name: str) -> set[int]:
    """The items that spell any word of the name, or the first piece of a word that none spells."""
    items: set[int] = set()
    for word in re.split(r"[\s_,/-]+", SUFFIXES.sub("", name)):
        with suppress(InputError):  # a blank, or beyond this vocabulary
            items.update(word_ids(tokenizer, word))
    return items
