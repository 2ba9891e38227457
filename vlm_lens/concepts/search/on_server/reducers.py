"""The study's passes on a server, from which only detectors, sums and counts come back.

Each sample's `labels` is its layout. States are keyed by arm, as (site, transport, control, upsample).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.concepts.search.on_server import detect
from vlm_lens.concepts.search.on_server.detect import probe_rows, probe_sums
from vlm_lens.concepts.search.on_server.features import Readout, random_head
from vlm_lens.concepts.search.on_server.split import Split
from vlm_lens.concepts.settings import OWN_NAME, RANDOM, SHUFFLED, SUPERVISED
from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Reducer
from vlm_lens.lens.on_server.vocabulary import mean_rows
from vlm_lens.stats.search import search
from vlm_lens.stats.search.exact import Detectors
from vlm_lens.stats.search.labels import float64_device
from vlm_lens.stats.search_counts import add_counts
from vlm_lens.stats.search_pool import choose_pool, merge_moments, pool_histograms, pool_moments

Key = tuple[str, str, str, int]
Tensors = dict[str, Tensor]


class Reading:
    """The arms that read the same features. The supervised probe has no `affine`, and reads the site as it is."""

    def __init__(self, arms: list[Key], affine: Any, scoring: str) -> None:
        self.arms = arms
        self.affine = affine
        self.scoring = scoring
        self.site = arms[0][0]
        self.random = arms[0][2] == RANDOM


class Group:
    """What every pass over some readings needs. `names` are each concept's places in `spellings`."""

    def __init__(
        self,
        readings: list[Reading],
        names: Int[Tensor, "concept k"],
        spellings: list[tuple[int, ...]],
        top: int,
        seed: int,
    ) -> None:
        self.readings = readings
        self.names = names
        self.spellings = spellings
        self.concepts = len(names)
        self.top = top
        self.seed = seed
        self.head: Any = None  # on a server, known once a sample has been seen
        self._random: Any = None

    def features(self, reading: Reading, x: Float[Tensor, "patch width"]) -> Float[Tensor, "patch d"]:
        return x if reading.affine is None else self._readout(reading).features(x)

    def rows(self, reading: Reading) -> Float[Tensor, "vocab d"]:
        return self._readout(reading).rows()

    def items(self, arm: Key, rows: Float[Tensor, "vocab d"]) -> Float[Tensor, "item d"]:
        """The rows that the arm's detectors are numbered by."""
        return mean_rows(rows, self.spellings) if arm[2] == OWN_NAME else rows

    def candidates(self, arm: Key) -> Int[Tensor, "concept k"] | None:
        """Each concept's own items, where the arm doesn't search the vocabulary."""
        return {SUPERVISED: torch.arange(self.concepts)[:, None], OWN_NAME: self.names}.get(arm[2])

    def choose(
        self,
        reading: Reading,
        features: Float[Tensor, "patch d"],
        splits: Mapping[int, Split],
        search: Callable[..., Detectors],
        memory: int,
        known: Mapping[Any, detect.Frozen],
    ) -> dict[Key, detect.Frozen]:
        """The detectors of the reading's arms, exactly, from all the fitting patches.

        `splits` are by upsampling. An upsampled arm refines one of the reading's own, or one that is `known`.
        """
        if reading.affine is None:
            rows = probe_rows(probe_sums(features, splits[1].labelled, splits[1].area, self.head.device))
        else:
            rows = self.rows(reading)
        frozen: dict[Key, detect.Frozen] = {}
        for arm in reading.arms:
            split = splits[arm[3]]
            shuffled = arm[2] == SHUFFLED
            among = self.candidates(arm)
            if among is None and arm[3] == 1:
                labels = split.labels(shuffled)
                found = search(features, rows, *labels, missed=split.missed, top=self.top, memory=memory)
                frozen[arm] = detect.freeze(found, rows)
                continue
            if among is None:
                among = {**known, **frozen}[*arm[:3], 1]["token"]
            items = self.items(arm, rows)
            frozen[arm] = detect.search_among(features, items, among, split, shuffled, self.top, memory)
        return frozen

    def _readout(self, reading: Reading) -> Readout:
        if reading.random and self._random is None:
            self._random = random_head(self.head, self.seed)
        return Readout(reading.affine, reading.scoring, self._random if reading.random else self.head)


class GroupReducer(Reducer):
    tokens = "image"

    def __init__(self, group: Group) -> None:
        self.group = group
        self.sites = list(dict.fromkeys(reading.site for reading in group.readings))

    def read(self, x: Float[Tensor, "token width"], ctx: Context) -> Float[Tensor, "patch width"]:
        self.group.head = ctx.head
        return ctx.pool(x)[0][ctx.labels["cells"].to(x.device)]

    def each(self, found: Tensors) -> Iterator[tuple[Reading, Float[Tensor, "patch d"]]]:
        for reading in self.group.readings:
            yield reading, self.group.features(reading, found[reading.site])


class Exact(GroupReducer):
    """Holds every fitting patch, and searches them as the local study does. Exports frozen detectors."""

    one_job = True

    def __init__(self, group: Group, memory: int) -> None:
        GroupReducer.__init__(self, group)
        self.memory = memory

    def update(self, state: Any, readings: Tensors, ctx: Context) -> list[tuple[Tensors, Tensors]]:
        return [*(state or []), (ctx.labels, readings)]

    def merge(self, a: list[Any], b: list[Any]) -> list[Any]:
        return a + b

    def export(self, state: list[tuple[Tensors, Tensors]]) -> dict[Key, detect.Frozen]:
        group = self.group
        frozen = dict[Key, detect.Frozen]()
        factors = {1} | {arm[3] for reading in group.readings for arm in reading.arms}
        splits = {up: Split([layout for layout, _ in state], group.concepts, up) for up in factors}
        for reading in group.readings:
            features = self._features(reading, [found[reading.site] for _, found in state])
            frozen.update(group.choose(reading, features, splits, search, self.memory, {}))
            del features
        return frozen

    def _features(self, reading: Reading, photos: list[Tensor]) -> Float[Tensor, "patch d"]:
        sizes = [len(x) for x in photos]
        first = self.group.features(reading, photos[0])
        features = first.new_empty(sum(sizes), first.shape[1])
        for part, x in zip(features.split(sizes), photos, strict=True):
            part.copy_(self.group.features(reading, x))
        return features


class Adding(GroupReducer):
    """A state of sums by arm. Subclasses write `sums`."""

    def sums(self, reading: Reading, features: Tensor, layout: Tensors) -> dict[Key, Tensors]:
        raise NotImplementedError

    def update(self, state: Any, readings: Tensors, ctx: Context) -> dict[Key, Tensors]:
        state = {} if state is None else state
        for reading, features in self.each(readings):
            new = self.sums(reading, features, ctx.labels)
            state.update({arm: add_counts(state[arm], x) if arm in state else x for arm, x in new.items()})
        return state  # type: ignore[no-any-return]

    def merge(self, a: dict[Key, Tensors], b: dict[Key, Tensors]) -> dict[Key, Tensors]:
        return {arm: add_counts(a[arm], b[arm]) for arm in a}


class Means(Adding):
    """The pool's first pass: sums over all pixels and over each concept's, or the supervised probe's own."""

    def sums(self, reading: Reading, features: Tensor, layout: Tensors) -> dict[Key, Tensors]:
        split = Split([layout], self.group.concepts)
        sums = {}
        for arm in (arm for arm in reading.arms if arm[3] == 1):
            x = split.placed(features, arm[2] == SHUFFLED).to(float64_device(features.device)).double()
            pixels = torch.cat([split.labelled.to_dense(), split.area[:, None]], 1).to(x)
            sums[arm] = {"pixels": pixels.sum(0), "sum": pixels.T @ x}
            if reading.affine is None:
                sums[arm] |= probe_sums(features, split.labelled, split.area, features.device)
        return sums


class Pools(GroupReducer):
    """Chooses the pools. Only the spread of each item's scores comes from this job's photos, since a covariance
    is too large to pass between jobs. `given` has the supervised probe's rows.
    """

    one_job = True

    def __init__(
        self, group: Group, means: dict[Key, Tensors], given: dict[Key, Tensor], size: int, bins: int
    ) -> None:
        GroupReducer.__init__(self, group)
        self.means = means
        self.given = given
        self.size = size
        self.bins = bins

    def update(self, state: Any, readings: Tensors, ctx: Context) -> list[Tensors]:
        split = Split([ctx.labels], self.group.concepts)
        state = [None] * len(self.group.readings) if state is None else state
        for number, (_, features) in enumerate(self.each(readings)):
            new = pool_moments(features, split.labelled, split.area)
            state[number] = new if state[number] is None else merge_moments(state[number], new)
        return state  # type: ignore[no-any-return]

    def merge(self, a: list[Tensors], b: list[Tensors]) -> list[Tensors]:
        return [merge_moments(*pair) for pair in zip(a, b, strict=True)]

    def export(self, state: list[Tensors]) -> dict[Key, Tensors]:
        pools = {}
        for reading, sampled in zip(self.group.readings, state, strict=True):
            for arm in (arm for arm in reading.arms if arm[3] == 1):
                rows = self.given[arm] if reading.affine is None else self.group.rows(reading)
                pixels, sums = (self.means[arm][name].to(sampled["mean"]) for name in ("pixels", "sum"))
                moments = {**sampled, "mean": sums[-1] / pixels[-1]}
                moments |= {"concept_pixels": pixels[:-1], "concept_sum": sums[:-1]}
                pools[arm] = self._pool(moments, self.group.items(arm, rows), self.group.candidates(arm))
        return pools

    def _pool(self, moments: Tensors, rows: Tensor, candidates: Tensor | None) -> Tensors:
        """`items` names the pool's rows, which stay here."""
        if candidates is None:
            pool = choose_pool(moments, rows, size=max(self.size, self.group.top), bins=self.bins)
            items = pool["token"].clamp(min=0).unique()
            return {"token": pool["token"], "slot": pool["slot"], "edges": pool["edges"], "items": items}
        token = candidates.masked_fill((moments["concept_pixels"].cpu() == 0)[:, None], -1)
        items, slot = token.clamp(min=0).unique(return_inverse=True)
        edges = choose_pool(moments, rows[items.to(rows.device)], size=len(items), bins=self.bins)["edges"]
        return {"token": token, "slot": slot, "edges": edges, "items": items}


class Histograms(Adding):
    """The pool's second pass. An upsampled arm counts the pool of the arm that it refines."""

    def __init__(self, group: Group, pools: dict[Key, Tensors]) -> None:
        GroupReducer.__init__(self, group)
        self.pools = pools

    def sums(self, reading: Reading, features: Tensor, layout: Tensors) -> dict[Key, Tensors]:
        sums = {}
        for arm in reading.arms:
            pool = self.pools[*arm[:3], 1]
            split = Split([layout], self.group.concepts, arm[3])
            if "rows" not in pool:
                rows = self.group.items(arm, self.group.rows(reading))
                pool["rows"] = rows[pool["items"].to(rows.device)]
            # Scores are linear in the features, so moving and interpolating either gives the same.
            x = split.placed(features.to(float64_device(features.device)).double(), arm[2] == SHUFFLED)
            sums[arm] = pool_histograms(x, pool, split.labelled, split.area, missed=split.missed)
        return sums


class Counts(GroupReducer):
    """Frozen detectors' pixel counts: for each arm, a list over the held-out photos."""

    def __init__(self, group: Group, frozen: dict[Key, detect.Frozen]) -> None:
        GroupReducer.__init__(self, group)
        self.frozen = frozen

    def update(self, state: Any, readings: Tensors, ctx: Context) -> dict[Key, list[Tensors]]:
        state = {} if state is None else state
        for reading, features in self.each(readings):
            for arm in reading.arms:
                frozen = self.frozen[arm]
                if "rows" not in frozen:
                    rows = self.group.items(arm, self.group.rows(reading))
                    frozen["rows"] = rows[frozen["token"][:, 0].clamp(min=0).to(rows.device)]
                counts = detect.count(frozen, features, ctx.labels, arm[2] == SHUFFLED, arm[3])
                state.setdefault(arm, []).append(counts)
        return state  # type: ignore[no-any-return]

    def merge(self, a: dict[Key, list[Tensors]], b: dict[Key, list[Tensors]]) -> dict[Key, list[Tensors]]:
        return {arm: a[arm] + b[arm] for arm in a}
