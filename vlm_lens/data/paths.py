"""File names as they arrive from other systems, and folders with stray files in them."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from vlm_lens.errors import InputError

# Copies and thumbnails that macOS, Synology drives, Linux and Windows leave behind.
_STRAY = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "lost+found", "system volume information"}


def is_stray(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _STRAY


def printable(name: str | os.PathLike[str]) -> str:
    """A file's name as text that can be saved, and that is the same on every system."""
    return unicodedata.normalize("NFC", os.fspath(name)).encode(errors="backslashreplace").decode()


def folded(name: str) -> str:
    """Equal for names that Windows or macOS take for one file."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def by_folded(names: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From pairs of a spelling and the real name: the real name of each folded spelling that has only one."""
    found = defaultdict(set)
    for spelling, name in names:
        found[folded(spelling)].add(name)
    return {key: same.pop() for key, same in found.items() if len(same) == 1}


def locate(name: str | os.PathLike[str]) -> Path:
    """The path as given, or else the one file that differs only in case, accents' encoding or slashes."""
    path = Path(os.path.expanduser(os.fspath(name).removeprefix("file://")))  # noqa: PTH111  (never raises)
    if os.path.lexists(path):
        return path
    found = Path()
    for part in Path(str(path).replace("\\", "/")).parts:
        try:
            if not os.path.lexists(found / part):
                part = _listing(found.absolute(), found.stat().st_mtime_ns)[folded(part)]
        except (OSError, KeyError, ValueError):
            return path
        found /= part
    return found


@lru_cache(maxsize=64)
def _listing(folder: Path, modified: int) -> dict[str, str]:
    return by_folded((path.name, path.name) for path in folder.iterdir())


def files_under(root: Path) -> list[Path]:
    """Every file that isn't hidden, sorted. Links are followed, unless they lead back to the same files."""

    def unlisted(error: OSError) -> None:
        fault = f"{error.filename} can't be listed ({error.strerror})"
        if Path(error.filename) == root:
            raise InputError(f"{fault}. Mend or move it.")
        warnings.warn(f"{fault}, so its files are left out.", stacklevel=2)

    found = []
    top = root.resolve()
    seen: set[Path] = set()
    for folder, folders, files in os.walk(root, onerror=unlisted, followlinks=True):
        if (real := (here := Path(folder)).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        if here != root and here.is_symlink():
            warnings.warn(f"{printable(here)} is a link to a folder, whose files are read too.", stacklevel=2)
        folders[:] = sorted(name for name in folders if not (is_stray(name) or _repeats(here / name, top)))
        found += [here / name for name in files if not is_stray(name)]
    return sorted(found, key=lambda path: (Path(printable(path)), path))


def _repeats(folder: Path, top: Path) -> bool:
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    return target.is_relative_to(top) or any(up.resolve().is_relative_to(target) for up in folder.parents)
