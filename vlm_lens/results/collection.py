"""The results of one run, by probe name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from vlm_lens.errors import InputError
from vlm_lens.results import store, views
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.files import MARKS, holds
from vlm_lens.storage.outputs import PAGE, write_page
from vlm_lens.viz.html import report


class Results(dict[str, Result]):
    """The results of one run, by probe name."""

    def __missing__(self, name: str) -> Result:
        raise InputError(f"No result named {name!r}. This run has {', '.join(self)}.")

    def save(self, path: PathLike, overwrite: bool = False, **options: Any) -> None:
        """A folder with everything in results.safetensors and a table for each probe: CSV, or Parquet if long.

        A path that ends in .safetensors gets that file alone. Another run's results are kept unless `overwrite`.

        Other endings save a view, which replaces any earlier one and can't be loaded: .pdf has each result's figure
        on a page, drawn with any `options` of `Result.plot`, and .html is the page of `write_html`. A picture such as
        .png or .svg, or a .csv table, holds one result.
        """
        if views.names_view(path, options):
            views.save_view(self, path, overwrite, options)
        else:
            store.save(self, path, overwrite, single=False)

    def write_html(self, path: PathLike, title: str = "Probe results", overwrite: bool = False) -> None:
        """One self-contained page. The index.html of another run's folder is kept unless `overwrite`."""
        path = Path(path).expanduser()
        if path.name.lower() == PAGE and holds(path.parent) == MARKS[store.FILE]:
            shared = [same for name, same in store.compare_saved(path.parent, self).items() if name in self]
            overwrite = overwrite or (bool(shared) and all(shared))
        write_page(path, report(self, title), overwrite)

    def _repr_html_(self) -> str:
        return "".join(result._repr_html_() for result in self.values())

    def __repr__(self) -> str:
        return "Results(" + "".join(f"\n  {result!r}" for result in self.values()) + "\n)"


def load_results(path: PathLike) -> Results | Result:
    """Whatever was saved at `path`: a run's `Results`, or one `Result`."""
    saved, single = store.read(path)
    results = Results({name: Result(name=name, **fields) for name, fields in saved.items()})
    return next(iter(results.values())) if single else results
