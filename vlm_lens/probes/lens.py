"""The lens: the words that each patch reads as, site by site."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from vlm_lens.adapters.sites import Selector
from vlm_lens.errors import InputError
from vlm_lens.hooks.decorators import Probe
from vlm_lens.lens.defaults import at_sites, default_transport
from vlm_lens.lens.transport import Transport, load_transport
from vlm_lens.lens.words import spell, token_text
from vlm_lens.probes.reducers.lens import PLACES, LensReducer
from vlm_lens.results.build import measured
from vlm_lens.results.files import PathLike, to_json
from vlm_lens.results.result import Result

if TYPE_CHECKING:
    from vlm_lens.hooks.model import HookedVLM
    from vlm_lens.hooks.run import Run

PATCH = ("site", "patch")


class Lens(Probe):
    """Each patch's `top` words, with their probabilities and the patch's box, for every sample.

    transport  a `Transport` or its file; by default the one shipped for this model, else the identity
    sites      by default the transport's own. Finer sites are averaged onto the language model's grid
    words      words to follow on every patch, as `chosen_probability`
    appearing  follows up to this many of each sample's own top words too, as `appearing_probability`
    """

    def __init__(
        self,
        transport: Transport | PathLike | None = None,
        sites: Selector | None = None,
        top: int = 5,
        *,
        words: str | Sequence[str] = (),
        appearing: int = 0,
    ) -> None:
        if top < 1 or appearing < 0:
            raise InputError(f"top must be at least 1 and appearing at least 0, not {top} and {appearing}.")
        if not isinstance(transport, Transport | None):
            transport = load_transport(transport)
        self.transport, self.sites, self.top, self.appearing = transport, sites, top, appearing
        self.words = list(dict.fromkeys([words] if isinstance(words, str) else words))

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "transport": self.transport and repr(self.transport)}

    def reducer(self, model: HookedVLM) -> LensReducer:
        chosen = [[one.ids for one in spell(model.tokenizer, word)] for word in self.words]
        return LensReducer(self._choose(model)[0].maps, self.top, chosen, self.appearing)

    def present(self, state: Any, run: Run) -> Result:
        model = run.model
        transport, source, notes = self._choose(model)
        fitted, used = transport.meta["processor_kwargs"], json.loads(to_json(model.adapter.processor_kwargs))
        if transport.photos and fitted != used:
            notes.append(
                f"The transport was fitted with processor settings {fitted}, and this run has {used}. "
                "Its words may be less apt."
            )
        data = self._dataset(state, run).assign_coords(transport=np.array(transport.method, dtype=object))
        about = {"method": transport.method, "source": source, "photos": len(transport.photos)}
        photos = {name: run.previews[name] for name, _ in state if name in run.previews}
        return Result("lens", data, "probability", notes, {"transport": about}, photos)

    def _choose(self, model: HookedVLM) -> tuple[Transport, str, list[str]]:
        """The transport, where it came from, and what the user should know of that."""
        if self.transport is not None:
            return at_sites(self.transport, model, self.sites), "given", []
        transport, reason = default_transport(model, self.sites)
        if reason is None:
            return transport, "shipped", []
        note = (
            f"{reason}, so patches are decoded as they are ('identity'), which reads well only in late layers. "
            "Fit a transport with vl.fit_transport or `vlm-lens fit`."
        )
        return transport, "default", [note]

    def _dataset(self, state: Any, run: Run) -> xr.Dataset:
        tokenizer = run.model.tokenizer
        dims: dict[str, tuple[str, ...]] = {"token_id": (*PATCH, "rank"), "probability": (*PATCH, "rank")}
        dims.update({"boxes": ("patch", "edge"), **dict.fromkeys(PLACES, ("patch",))})
        coords: dict[str, Any] = {"site": run.sites}
        if self.words:
            dims["chosen_probability"], coords["chosen"] = (*PATCH, "chosen"), self.words
        if self.appearing:
            dims.update(appearing_probability=(*PATCH, "appearing"), appearing_id=("appearing",))
        data = measured(state, dims, coords)
        data["word"] = _texts(tokenizer, data["token_id"])
        if self.appearing:
            data["appearing_word"] = _texts(tokenizer, data["appearing_id"])
        if self.words:
            items = [_items(tokenizer, word) for word in self.words]
            data = data.assign_coords(chosen_items=("chosen", np.array(items, dtype=object)))
        edges = {
            name: data["boxes"].isel(edge=i, drop=True) for i, name in enumerate(("x0", "y0", "x1", "y1"))
        }
        return data.drop_dims("edge").assign_coords(edges).set_coords(PLACES)


def _items(tokenizer: Any, word: str) -> str:
    """Such as "' to' + 'aster', 'To' + 'aster'"."""
    return ", ".join(" + ".join(map(repr, token_text(tokenizer, one.ids))) for one in spell(tokenizer, word))


def _texts(tokenizer: Any, ids: xr.DataArray) -> xr.DataArray:
    items, which = np.unique(ids, return_inverse=True)
    return ids.copy(data=np.array(token_text(tokenizer, items), dtype=object)[which].reshape(ids.shape))
