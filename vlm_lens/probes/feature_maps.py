"""Where in each photo a neuron, direction or SAE feature is active."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vlm_lens.errors import InputError
from vlm_lens.model.probing import Probe
from vlm_lens.probes.on_server.lens import PLACES
from vlm_lens.probes.on_server.units import FeatureMapsReducer
from vlm_lens.probes.units import Units
from vlm_lens.results.build import measured
from vlm_lens.results.result import Result
from vlm_lens.sae.bound import SAE

if TYPE_CHECKING:
    from vlm_lens.model.hooked_vlm import HookedVLM
    from vlm_lens.model.run import Run


class FeatureMaps(Probe):
    """Some units' `activation` on every patch of every sample, [sample, unit, patch], drawn on the photos.

    Args:
        source: An SAE from `vl.sae.load`, or a site, whose channels are the units.
        units: Their numbers. At a site, `{name: vector}` gives directions, each scaled to length 1.

    Example:
        ```python
        model.probe("cat.jpg", vl.probes.FeatureMaps(sae, [12, 408]))["featuremaps"].plot()
        ```
    """

    wants_photos = True

    def __init__(self, source: SAE | str, units: Any) -> None:
        if units is None:
            raise InputError("Name the units to draw. vl.probes.TopPatches looks through all of them.")
        self.units = Units(source, units)

    def settings(self) -> dict[str, Any]:
        return {"units": repr(self.units)}

    def reducer(self, model: HookedVLM) -> FeatureMapsReducer:
        return FeatureMapsReducer(self.units.site, self.units.encoder(model))

    def present(self, state: Any, run: Run) -> Result:
        dims = {
            "activation": ("unit", "patch"),
            "boxes": ("patch", "edge"),
            **dict.fromkeys(PLACES, ("patch",)),
        }
        data = measured(state, dims, {}).assign_coords(self.units.coords(run.model))
        edges = {
            name: data["boxes"].isel(edge=i, drop=True) for i, name in enumerate(("x0", "y0", "x1", "y1"))
        }
        data = data.drop_dims("edge").assign_coords(edges).set_coords(PLACES)
        photos = {name: run.previews[name] for name, _ in state if name in run.previews}
        return Result("feature_maps", data, "activation", meta=self.units.meta(), photos=photos)
