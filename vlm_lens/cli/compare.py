"""`vlm-lens compare`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_lens.cli import options


def compare(
    runs: Annotated[list[Path], Argument(help="Folders that `probe`, `train` or `Results.save` wrote.")],
    out: Annotated[Path, Option(help="The folder for index.html, comparison.csv and figures.")] = Path(
        "comparison"
    ),
    overwrite: options.Overwrite = False,
) -> None:
    """Set saved runs side by side: CKA, Fourier, PCA, attention mass, gates, accuracy and cost."""
    from vlm_lens.paradigms.studies import comparison

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The runs differ")  # they are printed under the table
        compared = comparison.compare(runs)
    compared.save(out, overwrite)
    print(compared, *(f"Note: {note}" for note in compared.caveats), f"Wrote {out / 'index.html'}", sep="\n")
