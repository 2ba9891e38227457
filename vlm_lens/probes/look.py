"""`vl.look`: the lens on one sample, as a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import Prompt, Sample
from vlm_lens.hooks.model import HookedVLM, require_model
from vlm_lens.lens.transport import Transport
from vlm_lens.probes.lens import Lens
from vlm_lens.results.files import PathLike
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

    `photo` may be a list, for one prompt with several photos. The page shows itself in Jupyter, `.save(path)`
    writes it as one offline file, and `.result` holds its numbers. Other arguments are those of `Lens`.
    """
    require_model(model)
    sample = photo if isinstance(photo, Sample) else Sample(photo)
    lens = Lens(transport, sites, top, words=words, appearing=APPEARING)
    return LookPage(model.probe([sample], {"lens": lens}, prompt, progress=False)["lens"])
