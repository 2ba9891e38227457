"""Plans the fit of several methods at once, in two stages whose states can be stored, sharded and merged.

1. `jacobian()` takes the gradients. `records()` can ride on the same forward pass.
2. `sums(...)` regresses each site on its targets, from those records or from a pass of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import DEFAULT_PROMPT, Prompt
from vlm_lens.errors import InputError, TransportError
from vlm_lens.lens import methods as recipes
from vlm_lens.lens.on_server.affine import PARTS, Affine
from vlm_lens.lens.on_server.jacobian import Sweeps
from vlm_lens.lens.on_server.records import Record, Records
from vlm_lens.lens.on_server.sums import Sums
from vlm_lens.lens.transport import Transport, describe
from vlm_lens.model.placement import require_gradients

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM

State = dict[str, Tensor]


class FitPlan:
    """`photos` gives the pixel hash, or hashes, of every fitting sample by its id, in a shard too.

    Each method is fitted at those of `sites` where it applies. The photos' `signatures` are stored with the
    transports, so that a study knows copies of them.
    """

    def __init__(
        self,
        model: HookedVLM,
        methods: Iterable[str],
        sites: Selector | None,
        photos: Mapping[str, str | list[str]],
        prompt: Prompt | None = None,
        seed: int = 0,
        sweeps: int = 2,
        signatures: Iterable[str] = (),
    ) -> None:
        if sweeps < 1:
            raise InputError(f"sweeps must be at least 1, not {sweeps}.")
        self.model, self.seed, self.prompt = model, seed, DEFAULT_PROMPT if prompt is None else prompt
        self.photos = {
            name: [hashes] if isinstance(hashes, str) else hashes for name, hashes in photos.items()
        }
        self.signatures = sorted(set(signatures) - {""})
        self.sweeps = max(sweeps, -(-len(photos) // model.adapter.d_model))  # a pass for every photo
        self.sites = recipes.patch_sites(model, recipes.default_sites(model) if sites is None else sites)
        self.methods = {m: [site for site in self.sites if recipes.applies(model, m, site)] for m in methods}
        for method, where in self.methods.items():
            if not where:
                raise TransportError(recipes.obstacle(model, method, self.sites[0]))
        if "tuned" in self.methods:  # it trains through the head, outside any forward pass
            require_gradients(model.hf_model)
        self.settings = {method: self._settings(method) for method in self.methods}
        self.jobs = {
            site: wanted
            for site in self.sites
            if (wanted := [m for m in self.methods if self._regressed(m, site)])
        }

    # Stage 1

    @property
    def stored_sites(self) -> list[str]:
        """The sites in a record: those asked for, and those that targets are made of."""
        return [site.name for site in self.model.sites.select([*self.sites, *self._target_sites()])]

    def records(self) -> Records:
        return self._records(self.stored_sites)

    def jacobian(self) -> Sweeps | None:
        """The reducer that takes gradients, if any method needs them."""
        model, sources = self.model, self.sources()
        sites = [self._differentiated(site) for site in self.fitted("jacobian")] + sources
        if not sites:
            return None
        # By content, so that the photos' order and names change nothing.
        order = sorted(self.photos, key=lambda name: (self.photos[name], name))
        slots = {name: slot for slot, name in enumerate(order)}
        marker = getattr(model.adapter.config, "image_token_id", None)
        sites = list(dict.fromkeys(sites))
        return Sweeps(sites, slots, model.adapter.d_model, self.sweeps, self.seed, sources, marker)

    # Stage 2

    @property
    def regresses(self) -> bool:
        return bool(self.jobs)

    def sums(self, gradients: State | None = None) -> Sums | None:
        """The reducer that regresses, if any method needs it. `gradients` is the whole state of `jacobian()`."""
        if not self.jobs:
            return None
        jacobians = {}
        if self.sources() and (sweeps := self.jacobian()):
            jacobians = sweeps.standardised(gradients or {})
        records = self._records([*self.jobs, *self._target_sites()])
        return Sums(records, self.jobs, self._roles(), jacobians, self.settings)

    def transports(self, gradients: State | None, solved: State | None) -> dict[str, Transport]:
        """By method. `solved` is what `sums(...).export` gave."""
        sweeps = self.jacobian() if self.fitted("jacobian") else None
        jacobians = sweeps.solve(gradients or {}) if sweeps else {}
        hashes = sorted({digest for digests in self.photos.values() for digest in digests})
        transports = {}
        for method, sites in self.methods.items():
            maps = {site: self._map(method, site, jacobians, solved or {}) for site in sites}
            seen = [] if method == "identity" else hashes
            meta = describe(self.model, self.settings[method], self.prompt, seen)
            meta["signatures"] = self.signatures if seen else []
            transports[method] = Transport(maps, method, recipes.scoring(method), meta)
        return transports

    def solve(self, gradients: State | None, records: Iterable[Record]) -> dict[str, Transport]:
        """Stage 2 from the stored records of all the fitting photos."""
        if (sums := self.sums(gradients)) is None:
            return self.transports(gradients, None)
        state: State = {}
        count, head = 0, self.model.head
        for record in records:
            state, count = sums.add(state, record, head), count + 1
        if count != len(self.photos) or not count:
            raise TransportError(f"There are {count} records for {len(self.photos)} fitting photos.")
        return self.transports(gradients, sums.export(state))

    # What each method needs

    def _map(self, method: str, site: str, jacobians: State, solved: State) -> Affine:
        if site not in self.fitted(method):
            return Affine()
        if not self._regressed(method, site):
            return Affine(weight=jacobians[site])
        if f"{method}/{site}/weight" not in solved:
            raise TransportError(f"The regression for {method!r} at {site} hasn't been solved.")
        fitted = Affine(
            **{part: solved[key] for part in PARTS if (key := f"{method}/{site}/{part}") in solved}
        )
        return fitted.then(jacobians[self._differentiated(site)]) if method == "jacobian" else fitted

    def _settings(self, method: str) -> dict[str, Any]:
        settings = dict(recipes.SETTINGS[method])
        terms = settings.get("terms", {})
        if method == "jacobian":
            settings["anchor"] = recipes.anchor(self.model)
        if "jacobian" in terms:
            settings["jacobian_sites"] = recipes.sources(self.model)
        if "values" in terms:
            settings["value_sites"] = [value for value, _, _ in recipes.value_paths(self.model)]
        if "jacobian" in (method, *terms):
            settings.update(sweeps=self.sweeps, seed=self.seed)
        return {**settings, "seed": self.seed} if method == "tuned" else settings

    def fitted(self, method: str) -> list[str]:
        sites = self.methods.get(method, []) if method != "identity" else []
        return [site for site in sites if not recipes.is_last(self.model, site)]

    def _regressed(self, method: str, site: str) -> bool:
        return site in self.fitted(method) and (method != "jacobian" or recipes.is_composed(self.model, site))

    def _differentiated(self, site: str) -> str:
        return recipes.anchor(self.model) if recipes.is_composed(self.model, site) else site

    def _needs(self) -> set[str]:
        """The methods that regress, and their terms."""
        methods = {method for wanted in self.jobs.values() for method in wanted}
        return methods | {f"smooth.{term}" for m in methods for term in self.settings[m].get("terms", ())}

    def sources(self) -> list[str]:
        return recipes.sources(self.model) if "smooth.jacobian" in self._needs() else []

    def _roles(self) -> dict[str, str]:
        roles = {"anchor": recipes.anchor(self.model)} if "jacobian" in self._needs() else {}
        return (
            {**roles, "final": self.model.adapter.final_site.name} if self._needs() - {"jacobian"} else roles
        )

    def _target_sites(self) -> list[str]:
        return [*self._roles().values(), *self.sources()]

    def _records(self, sites: list[str]) -> Records:
        values = recipes.value_paths(self.model) if "smooth.values" in self._needs() else []
        return Records(dict.fromkeys(sites), values)
