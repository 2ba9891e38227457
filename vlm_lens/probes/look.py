"""`vl.look`: the lens on one sample, as a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import Prompt, Sample
from vlm_lens.lens.defaults import fitted_transport
from vlm_lens.lens.transport import Transport
from vlm_lens.model.hooked_vlm import HookedVLM, require_model
from vlm_lens.model.state import unchanged
from vlm_lens.probes.lens import Lens
from vlm_lens.storage.atomic import PathLike
from vlm_lens.viz.look import LookPage

APPEARING = 1000


def look(
    model: HookedVLM,
    photo: Any,
    transport: Transport | PathLike | None = None,
    sites: Selector | None = None,
    *,
    words: str | Sequence[str] = (),
    top: int = 5,
    prompt: Prompt | None = None,
) -> LookPage:
    """A page with a site slider, each patch's words, and heat maps for them and for any `words`.

    The model is shown the photo with the processor settings that the transport was fitted with, so untiled under the
    shipped one.

    Args:
        model: From `vl.load` or `vl.wrap`.
        photo: A photo, a `vl.Sample`, or a list of photos for one prompt.
        transport: As for `vl.probes.Lens`.
        sites: As for `vl.probes.Lens`.
        words: As for `vl.probes.Lens`.
        top: As for `vl.probes.Lens`.
        prompt: "Describe the image." by default.

    Returns:
        The page. It shows itself in Jupyter, `.save(path)` writes it as one offline file, and `.result` holds its
        numbers.

    Raises:
        TransportError: The transport lacks one of the sites, is another model's, or contradicts a processor setting
            that the model was given.
    """
    require_model(model)
    sample = photo if isinstance(photo, Sample) else Sample(photo)
    lens = Lens(transport, sites, top, words=words, appearing=APPEARING)
    with unchanged():
        fitted = fitted_transport(model, lens.transport)
        view = fitted.meta["processor_kwargs"] if fitted else {}
        with model.adapter.processing({**view, **model.adapter.processor_kwargs}):
            return LookPage(model.probe([sample], {"lens": lens}, prompt, progress=False)["lens"])
