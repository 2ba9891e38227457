"""The mean Jacobian of the text's final states with respect to a patch.

J = mean over photos and patches of d(sum of the final states after the image) / d(patch). Each backward pass
takes one vector u of a random orthonormal basis as its cotangent, on one photo, and gives u @ J for every
site. A sweep is the d passes of one basis, and the sum of outer(u, gradient) over it is unbiased for J.
Pass p belongs to photo p mod n, so a photo's passes share its one forward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.padding import on_host
from vlm_lens.engine.reducers import Reducer
from vlm_lens.errors import TransportError
from vlm_lens.lens.on_server.records import text_start

SAMPLED_PATCHES = 1024  # over all photos, for the size of what each Jacobian gives
MOST_BYTES_ON_DEVICE = 2**26  # of gradients, before they are moved to the host together
State = dict[str, Tensor]


class Sweeps(Reducer):
    """The state holds "SLOT/SITE": the mean gradient of each of a photo's passes, and "SLOT/SITE/patches".

    `slots` numbers all the fitting photos by sample id. At the `sampled` sites a few patches are kept.
    """

    needs_grad = True
    each_step = True
    tokens = "image"

    def __init__(
        self,
        sites: list[str],
        slots: dict[str, int],
        d_model: int,
        sweeps: int,
        seed: int,
        sampled: list[str],
        marker: int | None,
    ) -> None:
        self.sites = sites
        self.slots = slots
        self.d_model = d_model
        self.sweeps = sweeps
        self.seed = seed
        self.sampled = sampled
        self.marker = marker
        self.objective_entries = len(self.passes(0))
        self._bases: dict[int, Tensor] = {}

    def passes(self, slot: int) -> range:
        return range(slot, self.sweeps * self.d_model, len(self.slots))

    def objective(self, final: Float[Tensor, "pos d"], ctx: Context) -> Float[Tensor, " entry"]:
        cotangents = []
        for number in self.passes(self._slot(ctx)):
            sweep, row = divmod(number, self.d_model)
            if sweep not in self._bases:
                self._bases[sweep] = basis(self.d_model, self.seed, sweep).float()
            cotangents.append(self._bases[sweep][row])
        return torch.stack(cotangents).to(final) @ final[text_start(ctx, self.marker) :].sum(0)

    def read_batch(self, x: Float[Tensor, "batch token d"], batch: BatchContext) -> dict[Any, Tensor]:
        """The mean "gradient" of each photo, and after the first pass its sampled patches under its number."""
        assert batch.grad is not None
        counts = batch.once("counts", lambda: torch.tensor(batch.counts)[:, None].to(x))
        found: dict[Any, Tensor] = {"gradient": batch.grad.sum(1) / counts}
        for item, ctx in enumerate(batch.contexts if batch.step == 0 and batch.site in self.sampled else ()):
            order = torch.randperm(batch.counts[item], generator=ctx.generator(self.seed, shared=True))
            found[item] = x[item, order[: -(-SAMPLED_PATCHES // len(self.slots))].to(x.device)]
        batch.scratch.setdefault(self, []).append(found)
        if len(batch.scratch[self]) * found["gradient"].nbytes > MOST_BYTES_ON_DEVICE:
            self._move_to_host(batch)
        return found

    def split(self, readings: dict[str, Any], batch: BatchContext) -> list[Any]:
        self._move_to_host(batch)
        gradients = {
            site: torch.stack([one["gradient"] for one in passes]) for site, passes in readings.items()
        }
        return [
            {site: (gradients[site][:count, item].clone(), readings[site][0].get(item)) for site in readings}
            for item, count in enumerate(batch.steps)
        ]

    def _move_to_host(self, batch: BatchContext) -> None:
        """The readings that are still on the device, by one transfer."""
        waiting = batch.scratch.pop(self, [])
        for found, moved in zip(waiting, on_host(waiting), strict=True):
            found.update(moved)

    def update(self, state: State | None, readings: dict[str, Any], ctx: Context) -> State:
        state = {} if state is None else state
        for site, (gradients, patches) in readings.items():
            state[key := f"{self._slot(ctx)}/{site}"] = gradients
            if not gradients.any():
                raise TransportError(
                    f"The Jacobian at {site} is all zero for {ctx.sample_id}: nothing there reaches the text. "
                    "Leave that site out."
                )
            if site in self.sampled:
                state[f"{key}/patches"] = patches
        return state

    def merge(self, a: State, b: State) -> State:
        return {**a, **b}

    def solve(self, state: State, sites: list[str] | None = None) -> dict[str, Float[Tensor, "d_model d_in"]]:
        """Each site's Jacobian, from whole sweeps only."""
        bases = torch.cat([basis(self.d_model, self.seed, sweep) for sweep in range(self.sweeps)]).float()
        cotangents = bases[[number for slot in range(len(self.slots)) for number in self.passes(slot)]]
        jacobians = {}
        for site in sites or self.sites:
            gradients = self._gather(state, site)
            if len(gradients) != len(cotangents):
                raise TransportError(
                    "These gradients come from other photos or sweeps. Fit again from the start."
                )
            with torch.autocast("cpu", enabled=False):
                jacobians[site] = cotangents.T @ gradients / self.sweeps
        return jacobians

    def standardised(self, state: State) -> dict[str, Tensor]:
        """The sampled sites' Jacobians, each scaled to move centred patches to a root mean square of 1."""
        scaled = {}
        jacobians = self.solve(state, self.sampled)
        for site in self.sampled:
            patches = self._gather(state, f"{site}/patches").double()
            moved = (patches - patches.mean(0)) @ jacobians[site].double().T
            scaled[site] = jacobians[site] / float(moved.square().mean().sqrt().clamp(min=1e-30))
        return scaled

    def _gather(self, state: State, name: str) -> Tensor:
        missing = [photo for photo, slot in self.slots.items() if f"{slot}/{name}" not in state]
        if missing:
            raise TransportError(
                f"{len(missing)} of {len(self.slots)} fitting photos have no gradients at {name}, such as "
                f"{missing[0]}, so the sweeps aren't whole. Run those photos too."
            )
        return torch.cat([state[f"{slot}/{name}"].cpu() for slot in range(len(self.slots))])

    def _slot(self, ctx: Context) -> int:
        if ctx.sample_id not in self.slots:
            raise TransportError(f"{ctx.sample_id} isn't among the fitting photos, or was given twice.")
        return self.slots[ctx.sample_id]


def basis(d: int, seed: int, sweep: int) -> Float[Tensor, "vector d"]:
    """Orthonormal rows that depend only on the seed and the sweep."""
    generator = torch.Generator().manual_seed((seed * 1_000_003 + sweep) % 2**63)
    q, r = torch.linalg.qr(torch.randn(d, d, generator=generator, dtype=torch.float64))
    rows: Tensor = (q * r.diagonal().sign()).T  # the signs would depend on the linear algebra library
    return rows
