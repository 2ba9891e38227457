"""The results of one run, by probe name."""

from __future__ import annotations

from pathlib import Path

from vlm_lens.errors import InputError
from vlm_lens.results import store
from vlm_lens.results.files import PathLike, write_text
from vlm_lens.results.outputs import check_page, is_index
from vlm_lens.results.result import Result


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
        """One self-contained page. The index.html of another run's folder is kept unless `overwrite`."""
        from vlm_lens.viz.html import report

        path = Path(path).expanduser()
        check_page(path, overwrite or (is_index(path) and store.is_saved_in(path.parent, self)))
        write_text(path, report(self, title))

    def _repr_html_(self) -> str:
        return "".join(result._repr_html_() for result in self.values())

    def __repr__(self) -> str:
        return "Results(" + "".join(f"\n  {result!r}" for result in self.values()) + "\n)"


def load_results(path: PathLike) -> Results | Result:
    """Whatever was saved at `path`: a run's `Results`, or one `Result`."""
    results, single = store.load(path)
    return next(iter(results.values())) if single else Results(results)
