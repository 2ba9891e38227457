"""How a remote study is cut to a server's limits, and what it then costs. It needs no weights and no server."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vlm_lens.concepts.settings import OWN_NAME, RANDOM, SUPERVISED, Arm, readings
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.remote.estimate import CODE_BYTES, Photos, StageCost, in_groups
from vlm_lens.remote.settings import Remote

POOL_SIZE = 32
BINS = 128
SEARCH_BYTES = 2**29  # the exact search's working memory, at most
Arms = list[Arm]  # that read the same features


@dataclass
class Budget:
    """`maps` has the bytes of each (site, transport); `log_probs` says whether any transport scores by them."""

    model: HookedVLM
    remote: Remote
    fit: Photos
    heldout: int
    concepts: int
    maps: Mapping[tuple[str, str], int]
    log_probs: bool

    @property
    def search_bytes(self) -> int:
        return min(SEARCH_BYTES, max(self.remote.server_bytes // 8, 2**20))

    def is_exact(self, arms: Iterable[Arm]) -> bool:
        """Nothing outlasts a job, so all the fitting photos must fit one upload, and their patches the memory."""
        return all(self._fits([reading], True) for reading in readings(arms))

    def groups(self, arms: Iterable[Arm], exact: bool) -> list[list[Arms]]:
        return in_groups(readings(arms), lambda group: self._fits(group, exact))

    @property
    def sampled(self) -> int:
        """How many photos give the spread of the pools' scores. The same for every arm, however they are grouped."""
        return min(self.fit.number, max(1, int(0.3 * self.remote.job_bytes) // self.fit.bytes_each))

    def stages(self, arms: Iterable[Arm], exact: bool) -> list[StageCost]:
        stages = []
        remote = self.remote
        present = min(self.concepts // 2, 12)  # concepts in a photo, each with a flag for every patch
        for group in self.groups(arms, exact):
            maps = self._maps(group)
            vectors = self._vectors(group)
            memory = self._memory(group, exact)
            if exact:
                stages.append(self.fit.stage("Exact search", remote, maps, vectors // 2, memory))
            else:
                edges = self._pool_cells(group) * 8
                some = self.fit._replace(number=self.sampled)
                grams = sum(8 * self._width(one) ** 2 for one in group if one[0].control == SUPERVISED)
                stages.append(self.fit.stage("Pool: means", remote, maps, vectors + grams, memory))
                stages.append(some.stage("Pool: choice", remote, maps + vectors, edges, memory))
                stages.append(self.fit.stage("Pool: histograms", remote, maps + edges, 2 * edges, memory))
            each = sum(
                16 * self.concepts + present * self.fit.cells * arm.upsample**2
                for one in group
                for arm in one
            )
            heldout = self.fit._replace(number=self.heldout)
            rows = vectors // 2 if exact else 0
            stages.append(heldout.stage("Held-out counts", remote, maps + rows, 0, self._heads(group), each))
        return stages

    def _fits(self, group: list[Arms], exact: bool) -> bool:
        maps = self._maps(group)
        limit = self.remote.job_bytes
        if exact:
            sent = maps + CODE_BYTES + self.fit.number * self.fit.bytes_each <= limit
        else:  # the smaller the share for photos, the more often the maps are sent
            sent = maps + self._pool_cells(group) * 8 <= 0.6 * limit and self._pool_cells(group) * 16 <= limit
        return sent and self._memory(group, exact) + maps <= self.remote.server_bytes

    def _width(self, reading: Arms) -> int:
        return self.model.sites[reading[0].site].width or 0

    def _maps(self, group: list[Arms]) -> int:
        return sum(self.maps.get(pair, 0) for pair in {(one[0].site, one[0].transport) for one in group})

    def _vectors(self, group: list[Arms]) -> int:
        """One float64 vector for each concept and arm."""
        return 8 * self.concepts * self.model.adapter.d_model * sum(map(len, group))

    def _pool_cells(self, group: list[Arms]) -> int:
        sizes = {OWN_NAME: 4, SUPERVISED: 1}
        return self.concepts * BINS * sum(sizes.get(arm.control, POOL_SIZE) for one in group for arm in one)

    def _heads(self, group: list[Arms]) -> int:
        """The unembedding, which a sandbox must recover, and its copies."""
        adapter = self.model.adapter
        copies = 1 + self.log_probs + any(one[0].control == RANDOM for one in group)
        return int(
            copies * adapter.text_config.vocab_size * adapter.d_model * self.model.hf_model.dtype.itemsize
        )

    def _memory(self, group: list[Arms], exact: bool) -> int:
        d = self.model.adapter.d_model
        if not exact:  # a covariance for each reading, and room to add to one
            return self._heads(group) + 8 * d * d * (len(group) + 3) + 32 * self._pool_cells(group)
        widths = sum({one[0].site: self._width(one) for one in group}.values())
        patches = self.fit.number * self.fit.cells
        return (
            self._heads(group) + 4 * patches * (widths + max(d, *map(self._width, group))) + self.search_bytes
        )
