"""`vl.look`: the lens and the reply's word maps on one sample, as a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import Prompt, Sample
from vlm_lens.errors import InputError
from vlm_lens.lens.defaults import fitted_transport
from vlm_lens.lens.transport import Transport
from vlm_lens.model.hooked_vlm import HookedVLM, require_model
from vlm_lens.model.probing import Probe
from vlm_lens.model.state import unchanged
from vlm_lens.probes.lens import Lens
from vlm_lens.probes.word_maps import WordMaps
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
    max_new_tokens: int = 40,
    maps: WordMaps | None = None,
) -> LookPage:
    """A page with a map for each word of the reply, each patch's words site by site, and heat maps for those.

    The model is shown the photo with the processor settings that the transport was fitted with, so untiled under the
    shipped one.

    Args:
        model: From `vl.load` or `vl.wrap`.
        photo: A photo, a video, a list of photos for one prompt, or a `vl.Sample`, whose answer stands for the reply.
        transport: As for `vl.probes.Lens`.
        sites: As for `vl.probes.Lens`.
        words: As for `vl.probes.Lens`.
        top: As for `vl.probes.Lens`.
        prompt: "Describe the image." by default.
        max_new_tokens: The longest reply. 0 leaves the reply and its maps out.
        maps: The probe that maps the reply's words, by default `vl.probes.WordMaps()`.

    Returns:
        The page. It shows itself in Jupyter, `.save(path)` writes it as one offline file, and `.result` and `.maps`
        hold its numbers.

    Raises:
        TransportError: The transport lacks one of the sites, is another model's, or contradicts a processor setting
            that the model was given.
    """
    require_model(model)
    sample = photo if isinstance(photo, Sample) else Sample(photo)
    lens = Lens(transport, sites, top, words=words, appearing=APPEARING)
    if not isinstance(maps, WordMaps | None) or (maps and maps.name != WordMaps.name):
        raise InputError(f"maps takes a vl.probes.WordMaps, such as WordMaps('gradcam'), not {maps!r:.60}.")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens is a whole number, or 0 for no reply, not {max_new_tokens!r:.60}.")
    probes: dict[str, Probe] = {"lens": lens}
    generate = None
    if max_new_tokens:
        probes["word_maps"] = maps or WordMaps()
        generate = {"max_new_tokens": max_new_tokens}
    with unchanged():
        fitted = fitted_transport(model, lens.transport)
        view = fitted.meta["processor_kwargs"] if fitted else {}
        with model.adapter.processing({**view, **model.adapter.processor_kwargs}):
            results = model.probe([sample], probes, prompt, generate=generate, progress=False)
    return LookPage(results["lens"], results.get("word_maps"))
