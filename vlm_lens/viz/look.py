"""The look page: one offline HTML file from a lens result."""

from __future__ import annotations

import base64
import html
from typing import Any

import numpy as np

from vlm_lens.errors import InputError
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.outputs import write_page
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.html import templates
from vlm_lens.viz.lens_views import ShownPhoto, transport_caption, views
from vlm_lens.viz.overlay import unseen
from vlm_lens.viz.style import short_names

STEPS_PER_NAT = 1000  # heat maps are 16-bit counts of these below a probability of 1
ABSENT = 2**16 - 1


class LookPage:
    """`result` is a lens result of one sample, which followed its appearing words."""

    def __init__(self, result: Drawable) -> None:
        self.result = result
        self.html = _render(result)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """One offline page. The index.html of a run's folder is kept unless `overwrite`."""
        write_page(path, self.html, overwrite)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="look" style="width: 100%; height: 860px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'

    def __repr__(self) -> str:
        return f"LookPage({self.result!r})"


def _render(result: Drawable) -> str:
    if not (shown := views(result)):
        raise InputError(
            "This model's visual tokens have no place in the photo, so they can't be drawn on it. "
            "vl.probes.Lens lists their words."
        )
    sample = shown[0].data
    sites = [str(site) for site in sample["site"].to_numpy()]
    named = list(sample["chosen"].to_numpy()) if "chosen" in sample.dims else []
    data = {
        "sites": sites,
        "short": short_names(sites),
        "named": named,
        "appearing": sample["appearing_word"].to_numpy().tolist(),
        "steps": STEPS_PER_NAT,
        "absent": ABSENT,
        "views": [_view(view) for view in shown],
    }
    page = templates().get_template("look.html")
    return page.render(data=data, meta=result.meta, transport=transport_caption(result), notes=result.notes)


def _view(view: ShownPhoto) -> dict[str, Any]:
    data = view.data
    size = (view.photo["width"], view.photo["height"])
    followed = [data[name] for name in ("chosen_probability", "appearing_probability") if name in data]
    heat = np.concatenate([array.transpose(..., "site", "patch").to_numpy() for array in followed])
    counts = np.nan_to_num(-np.log(heat.astype(float).clip(min=1e-28)) * STEPS_PER_NAT, nan=ABSENT)
    return {
        "title": view.title,
        "photo": view.photo,
        "boxes": view.boxes.astype(float).round(1).tolist(),
        "unseen": unseen(view.boxes, size).round(1).tolist(),
        "words": data["word"].to_numpy().tolist(),
        "probabilities": np.nan_to_num(data["probability"].to_numpy().astype(float), nan=-1)
        .round(6)
        .tolist(),
        "heat": base64.b64encode(
            counts.round().clip(0).astype("<u2").tobytes()
        ).decode(),  # [word, site, patch]
    }
