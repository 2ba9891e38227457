"""Results saved as what their file's ending names: a figure, a page or a table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_lens.errors import InputError
from vlm_lens.results.tables import SUFFIXES, write_table
from vlm_lens.storage.atomic import PathLike, atomic
from vlm_lens.storage.outputs import check_page, write_page
from vlm_lens.viz.drawable import Drawable
from vlm_lens.viz.html import report

FIGURES = (".pdf", ".svg", ".eps", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
PAGES = (".html", ".htm")
DOTS_AN_INCH = 200


def names_view(path: PathLike, options: Mapping[str, Any]) -> bool:
    """Whether `path` names a figure, page or table, and not stored results. Only a figure takes `options`."""
    path = Path(path).expanduser()
    ending = "" if path.is_dir() else path.suffix.lower()
    if options and ending not in FIGURES:
        raise InputError(
            f"{next(iter(options))}= is for a figure, such as plot.pdf, and {path.name} isn't one."
        )
    return ending in (*FIGURES, *PAGES, *SUFFIXES)


def save_view(
    results: Mapping[str, Drawable], path: PathLike, overwrite: bool, options: dict[str, Any]
) -> None:
    """A view replaces an earlier one, as `savefig` would. A PDF has a page for each result."""
    ending = Path(path).suffix.lower()
    if ending in PAGES:
        write_page(path, report(results, "Probe results"), overwrite)
        return
    if len(results) != 1 and not (ending == ".pdf" and results):
        raise InputError(
            f"A {ending} file holds one result, and these are {len(results)}. Save one of them, as in "
            "results[name].save(path), or all as .pdf or .html."
        )
    check_page(path, overwrite)
    if ending in SUFFIXES:
        write_table(Path(path), next(iter(results.values())))
        return
    if options.get("interactive"):
        raise InputError("An interactive plot can't be saved as a picture. Save the result as .html.")
    dpi = options.pop("dpi", DOTS_AN_INCH)
    figures = [result.plot(**options) for result in results.values()]
    with atomic(path) as scratch:
        if ending == ".pdf":
            from matplotlib.backends.backend_pdf import PdfPages

            with PdfPages(scratch) as pages:
                for figure in figures:
                    pages.savefig(figure, dpi=dpi)
        else:
            figures[0].savefig(scratch, dpi=dpi)
