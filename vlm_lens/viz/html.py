"""Results as HTML: a fragment for Jupyter, and one self-contained page for a run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_lens.storage.files import to_json
from vlm_lens.storage.fingerprints import fingerprint
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.templating import templates

EXPLANATIONS = {
    "cka": "How alike the tokens' arrangement is between two sites: 1 is the same up to rotation and scale.",
    "fourier": "Amplitude at high spatial frequency relative to the lowest: higher means finer detail.",
    "pca": "Image and text tokens on shared principal axes, and numbers for how far apart they lie.",
    "attention_mass": "The share of attention that each part of the input gets while the model writes its reply.",
    "lens": "The words that each patch reads as, after its transport to the last layer.",
    "text_lens": "The next token that each text position reads as, layer by layer.",
    "word_maps": "A map on the photo for each word of the reply.",
    "word_confidence": "Each word's highest probability on any patch. A low one suggests that the thing isn't there.",
    "top_patches": "The patches that activate each unit most, outlined in their surroundings, with its words.",
    "feature_maps": "How active each unit is on each patch.",
    "reconstruction": "How much of the activations' variance the SAE misses, and how many features it uses.",
    "linear_probe": "How well a linear classifier reads the label in photos that it wasn't fitted on, by balanced "
    "accuracy. The dotted line has the labels shuffled.",
    "sweep": "How much an edit changes the answer's log-probability. Below zero, or red, it makes it less likely.",
}
MOST_ROWS = 40  # of a result that is text, and so is shown as a table
PLOTLY = {"displaylogo": False, "showSendToCloud": False}  # that button would upload the chart


def result_html(result: Drawable) -> str:
    return templates().get_template("result.html").render(section=_section(result))


def report(results: Mapping[str, Drawable], title: str, remarks: Sequence[str] = ()) -> str:
    sections = []
    scripts = False
    for result in results.values():
        sections.append(section := _section(result))
        if _is_whole(result, "pca"):
            figure = result.plot(interactive=True)
            section["live"] = figure.to_html(full_html=False, include_plotlyjs=not scripts, config=PLOTLY)
            scripts = True
    meta = next((result.meta for result in results.values()), {})
    page = templates().get_template("report.html")
    return page.render(title=title, remarks=remarks, sections=sections, meta=meta, key=_key(results))


def is_report(page: Path) -> bool:
    """Whether `report` drew this page, and not a user or another command."""
    text = page.read_bytes() if page.is_file() else b""
    return b'<section id="section-1">' in text and b"<summary>Settings and provenance</summary>" in text


def is_drawn_from(page: Path, results: Mapping[str, Drawable]) -> bool:
    return _key(results).encode() in page.read_bytes()


def _key(results: Mapping[str, Drawable]) -> str:
    return fingerprint([(to_json(result.meta), result.data.to_numpy()) for result in results.values()])


def _is_whole(result: Drawable, kind: str) -> bool:
    from vlm_lens.viz.plots import has_own_plot  # matplotlib takes a while to import

    return result.kind == kind and has_own_plot(result)


def _reply_frame(result: Drawable) -> str:
    """Word maps are shown as a page to point at, in place of a picture, wherever they have their photos."""
    from vlm_lens.viz.look import framed, word_maps_page

    page = word_maps_page(result)
    return framed(page, 620) if page else ""


def _section(result: Drawable) -> dict[str, Any]:
    frame = _reply_frame(result) if _is_whole(result, "word_maps") else ""
    has_numbers = any(array.dtype.kind in "biuf" for array in result.dataset.data_vars.values())
    table = (
        ""
        if result.data.dtype.kind in "biuf"
        else result.to_pandas().to_html(max_rows=MOST_ROWS, index=False)
    )
    return {
        "name": result.name or result.kind,
        "summary": repr(result),
        "explanation": EXPLANATIONS.get(result.kind, ""),
        "notes": result.notes,
        "picture": result.plot().data_uri() if has_numbers and not frame else "",
        "table": table,
        "frame": frame,
        "provenance": json.dumps(json.loads(to_json(result.meta)), indent=1, ensure_ascii=False),
        "live": "",
    }
