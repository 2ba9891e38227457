"""Gates: how far gated cross-attention lets the image into the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector
from vlm_lens.engine.plan import token_kinds
from vlm_lens.errors import UnsupportedModelError
from vlm_lens.model.probing import Probe, check_reduce
from vlm_lens.probes.on_server.gates import GatesReducer
from vlm_lens.results.build import measured
from vlm_lens.results.result import Result

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM
    from vlm_lens.model.run import Run


class Gates(Probe):
    """Each gate, tanh(alpha) on attention and tanh(beta) on the MLP, at the gated updates among `sites`.

    A gate is measured as the factor that best turns the sublayer's output into the stream's change, so no
    weight is read; one that differs by channel gives its mean, weighted by that output's square.
    `result["relative_norm"]` is the update's norm over the stream's before it, averaged over `tokens`.
    """

    def __init__(
        self,
        sites: Selector = "blocks.*",
        tokens: str | Sequence[str] = ("text", "last"),
        *,
        reduce: str = "mean",
    ) -> None:
        self.sites = sites
        self.tokens = tokens
        self.reduce = check_reduce(reduce)

    def reducer(self, model: HookedVLM) -> GatesReducer:
        gated = [(site.since or "", site.name, site.ungated or "") for site in self._gated(model)]
        return GatesReducer(gated, token_kinds(self.tokens), self.reduce)

    def present(self, state: Any, run: Run) -> Result:
        names = [site.name for site in self._gated(run.model)]
        data = measured(state, {"gate": ("site",), "relative_norm": ("site",)}, {"site": names})
        return Result("gates", data, "gate")

    def _gated(self, model: HookedVLM) -> list[Site]:
        if not (gated := [site for site in model.sites.select(self.sites) if site.ungated]):
            raise UnsupportedModelError(
                f"This {model.adapter.paradigm.upper()} model has no gated updates at {self.sites!r}. Gates reads "
                "gated cross-attention, as in Mllama and Idefics 1; elsewhere use AttentionMass."
            )
        return gated
