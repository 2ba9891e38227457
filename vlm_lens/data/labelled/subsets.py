"""Seeded subsets of photos that don't lose the rare concepts."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping

from vlm_lens.errors import InputError


def choose_subset(concepts: Mapping[str, Collection[int]], size: int, seed: int, cover: int) -> set[str]:
    """`size` photo ids out of `concepts`, which gives each photo's concepts.

    While some concept is in fewer than `cover` chosen photos, the least covered one (the rarest, among
    equals) adds its next photo. The rest are random. Neither step depends on the order of the photos.
    """
    if size < 0:
        raise InputError(f"A subset can't have {size} photos. Give 0 or more, or None for all.")
    shuffled = sorted(concepts, key=lambda id: hashlib.sha256(f"{seed}/{id}".encode()).digest())
    waiting: dict[int, deque[str]] = defaultdict(deque)
    for id in shuffled:
        for concept in concepts[id]:
            waiting[concept].append(id)
    needy = sorted(waiting, key=lambda concept: (len(waiting[concept]), concept))

    chosen: set[str] = set()
    covered: Counter[int] = Counter()
    while len(chosen) < size and (needy := [c for c in needy if covered[c] < cover and waiting[c]]):
        id = waiting[min(needy, key=covered.__getitem__)].popleft()
        if id not in chosen:
            chosen.add(id)
            covered.update(concepts[id])
    return chosen | set([id for id in shuffled if id not in chosen][: size - len(chosen)])
