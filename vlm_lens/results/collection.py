"""The results of one run, by probe name."""

from __future__ import annotations

import warnings
from pathlib import Path

from vlm_lens.errors import InputError
from vlm_lens.results import store
from vlm_lens.results.result import Result
from vlm_lens.storage.files import PathLike, write_text
from vlm_lens.storage.outputs import MARKS, check_page, copy_aside, holds, is_index


class Results(dict[str, Result]):
    """The results of one run, by probe name."""

    def __missing__(self, name: str) -> Result:
        raise InputError(f"No result named {name!r}. This run has {', '.join(self)}.")

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """A folder with everything in results.safetensors and a CSV table for each probe.

        A path that ends in .safetensors gets that file alone. Another run's results are kept unless `overwrite`.
        """
        store.save(self, path, overwrite, single=False)

    def write_html(self, path: PathLike, title: str = "Probe results", overwrite: bool = False) -> None:
        """One self-contained page. Another run's index.html is copied aside or kept, unless `overwrite`."""
        from vlm_lens.viz.html import report

        path = Path(path).expanduser()
        beside_results = is_index(path) and holds(path.parent) == MARKS[store.FILE]
        check_page(path, overwrite or beside_results)
        if beside_results and not overwrite and not store.is_saved_in(path.parent, self):
            warnings.warn(
                f"{path.parent} holds another run's results, whose page is now {copy_aside(path).name}. Save these "
                "results there too, or choose another path.",
                stacklevel=2,
            )
        write_text(path, report(self, title))

    def _repr_html_(self) -> str:
        return "".join(result._repr_html_() for result in self.values())

    def __repr__(self) -> str:
        return "Results(" + "".join(f"\n  {result!r}" for result in self.values()) + "\n)"


def load_results(path: PathLike) -> Results | Result:
    """Whatever was saved at `path`: a run's `Results`, or one `Result`."""
    results, single = store.load(path)
    return next(iter(results.values())) if single else Results(results)
