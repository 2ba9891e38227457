"""A concept's own name, as it is said and as tokens spell it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.errors import InputError
from vlm_lens.lens.words import Spelling, spell
from vlm_lens.model.hooked_vlm import HookedVLM

# COCO's bookkeeping, as in "tree-merged", "sky-other-merged" and "door-stuff".
SUFFIXES = re.compile(r"(-(merged|other|stuff))+$")


class OwnNames(NamedTuple):
    """What the own-name control chooses among. Its items are places in `spellings`, and not token ids."""

    spellings: list[Spelling]
    candidates: Int[Tensor, "concept k"]  # padded with -1

    @property
    def ids(self) -> list[tuple[int, ...]]:
        """Never empty, since concepts without a detector read the first row and discard it."""
        return [spelling.ids for spelling in self.spellings] or [(0,)]


def own_names(model: HookedVLM, concepts: Sequence[str]) -> OwnNames:
    found = [_spellings(model, name) for name in concepts]
    spellings = sorted({spelling for own in found for spelling in own})
    places = {spelling: place for place, spelling in enumerate(spellings)}
    most = max(1, *map(len, found))
    candidates = [sorted(places[spelling] for spelling in own) + [-1] * (most - len(own)) for own in found]
    return OwnNames(spellings, torch.tensor(candidates))


def spoken(name: str) -> str:
    """As a question has it: "sky" for "sky-other-merged", and "brick wall" for "wall-brick"."""
    name = re.sub(r"^(wall|floor)-(\w+)$", r"\2 \1", SUFFIXES.sub("", name))
    return re.sub(r"[_-]+", " ", name)


def _spellings(model: HookedVLM, name: str) -> set[Spelling]:
    """Of the whole name, or of each of its synonyms, as in "sofa, couch" and "tv/monitor"."""
    found: set[Spelling] = set()
    for synonym in re.split("[,;/]", name):
        with suppress(InputError):  # a blank, or beyond this vocabulary
            found.update(spell(model.tokenizer, spoken(synonym.strip())))
    return {spelling for spelling in found if max(spelling.ids) < model.adapter.text_config.vocab_size}
