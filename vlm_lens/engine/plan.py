"""Everything that a run asks of the model, with its sites resolved. Travels to NDIF."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from vlm_lens.adapters.site import Site
from vlm_lens.engine.contracts import Reducer

Request = tuple[Site, tuple[str, ...]]  # a site, and the kinds of token wanted there
States = dict[str, dict[Any, Any]]  # probe name -> group (None without groupby) -> state


class Reader:
    """A reducer and what it reads, in forward order."""

    def __init__(self, reducer: Reducer, requests: list[Request]) -> None:
        self.reducer = reducer
        self.requests = requests
        self.needs_generation = reducer.needs_generation or any("generated" in kinds for _, kinds in requests)
        self.exports = "export" in vars(reducer) or type(reducer).export is not Reducer.export

    @property
    def reads_answer(self) -> bool:
        """Whether a forced answer can change its readings. Tokens before the answer never see it."""
        asked = {kind for site, tokens in self.requests if site.space == "sequence" for kind in tokens}
        return not self.needs_generation and (
            self.reducer.needs_grad or bool(asked & {"all", "text", "answer"})
        )


class PlannedEdit:
    """An edit's name and function, and where it acts, in forward order."""

    def __init__(self, name: str, apply: Callable[..., Any], requests: list[Request]) -> None:
        self.name = name
        self.apply = apply
        self.requests = requests


class Plan:
    """`sites` is every site to tap, in forward order. `generate` holds settings for the model's `generate`."""

    def __init__(
        self,
        readers: dict[str, Reader],
        edits: list[PlannedEdit],
        sites: list[Site],
        final: Site,
        generate: dict[str, Any] | None = None,
        groupby: str | None = None,
        early_stop: bool = True,
    ) -> None:
        self.readers = readers
        self.edits = edits
        self.sites = sites
        self.final = final
        self.generate = generate
        self.groupby = groupby
        self.early_stop = early_stop
        # For a sweep: modules whose outputs this pass keeps, or takes from the one that kept them, each with the
        # name of its last site; and the passes that the sweep is made of.
        self.keeps: dict[str, str] = {}
        self.skips: dict[str, str] = {}
        self.stages: list[Plan] = []
        self.sums_spellings = False
        self.needs_grad = any(reader.reducer.needs_grad for reader in readers.values())
        # In context, hook_visual is some rows of its block's output. Where both are tapped they are handled
        # together, at the block, so that a probe at either sees the edits of both.
        self.guests = {host.name: site for site in sites if (host := host_of(site, sites))}

    @property
    def follows_reply(self) -> bool:
        return any(reader.needs_generation for reader in self.readers.values())

    @property
    def answer_readers(self) -> list[str]:
        return [name for name, reader in self.readers.items() if reader.reads_answer]

    def merge(self, a: States, b: States) -> States:
        """What one pass over the samples of both would give."""
        merged = {name: dict(a.get(name, {})) for name in self.readers}
        for name, groups in b.items():
            for group, state in groups.items():
                mine = merged[name].get(group)
                merged[name][group] = state if mine is None else self.readers[name].reducer.merge(mine, state)
        return merged

    def export(self, states: States) -> States:
        """Each reducer's last step. Exported states can't be merged."""
        return {
            name: {group: self.readers[name].reducer.export(state) for group, state in groups.items()}
            for name, groups in states.items()
        }


def host_of(site: Site, sites: Iterable[Site]) -> Site | None:
    """The site, among `sites`, whose rows this one shows."""
    if site.gather != "sequence":
        return None
    beside = (other for other in sites if (other.module, other.side) == (site.module, site.side))
    return next((other for other in beside if other.space == "sequence" and not other.since), None)
