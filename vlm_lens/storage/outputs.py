"""Whether an output may go where it was sent. Commands ask before their work, and savers as they write."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from vlm_lens.errors import InputError
from vlm_lens.storage.atomic import PathLike, atomic, settle

PAGE, STUDY = "index.html", "study.json"
# The file that tells each kind of folder.
MARKS = {
    STUDY: "a concept study",
    "comparison.csv": "a comparison",
    "findings.csv": "a small study",
    "results.safetensors": "another run's results",
    "run.json": "a training run or an unfinished study",
}
WITH_PAGE = (STUDY, "comparison.csv", "results.safetensors")


def check_output(*paths: PathLike, overwrite: bool = False) -> None:
    """Refuses files that can't be written, and unless `overwrite` those that exist. It creates nothing."""
    for path in (Path(path).expanduser() for path in paths):
        settle(path.parent)
        nearest = next(parent for parent in path.absolute().parents if parent.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, where a folder is needed. Choose another path.")
        if path.is_dir():
            raise InputError(
                f"{path} exists as a folder, where a file is to be written. Choose another path."
            )
        if path.exists() and not overwrite:
            what = holds(path.parent)
            found = f"{path.parent} holds {what}, and {path.name}" if what else path
            raise InputError(
                f"{found} exists. Choose another path, or pass --overwrite (overwrite=True) to replace it."
            )
        if not os.access(nearest, os.W_OK):
            raise InputError(f"You may not write in {nearest}. Choose another path.")


def check_page(path: PathLike, overwrite: bool = False) -> None:
    """A page that is asked for by name may replace an earlier one, but not the index of a run's folder."""
    check_output(path, overwrite=overwrite or not is_index(path))


def copy_aside(path: Path) -> Path:
    """To NAME.earlier-1.SUFFIX, or the next number that is free."""
    names = (path.with_name(f"{path.stem}.earlier-{n}{path.suffix}") for n in count(1))
    with atomic(aside := next(name for name in names if not name.exists())) as scratch:
        shutil.copyfile(path, scratch)
    return aside


def is_index(path: PathLike) -> bool:
    """Whether this page shows the tables that lie beside it."""
    path = Path(path).expanduser()
    return path.name.lower() == PAGE and path.exists() and _mark(path.parent) in WITH_PAGE


def holds(folder: Path) -> str | None:
    """In words, the run that is in this folder."""
    return MARKS.get(_mark(folder) or "")


def _mark(folder: Path) -> str | None:
    settle(folder)
    return next((name for name in MARKS if (folder / name).exists()), None)


class Output:
    """A claimed output. PROVISIONAL: this holds the interface only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / ".work"
        self.finished = False

    def take_over(self, reason: str) -> None:
        raise InputError(reason)

    def also_known_as(self, run: str) -> None:
        pass


@contextmanager
def claim(path: PathLike, run: str, *, overwrite: bool = False) -> Iterator[Output]:
    yield Output(Path(path).expanduser())
