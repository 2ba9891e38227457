"""Writing that a full disk or a kill can't leave half done: one file, or several of a folder together."""

from __future__ import annotations

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from vlm_lens.errors import VLMLensError

PathLike = str | os.PathLike[str]
PENDING = ".replacing"  # a finished save whose files haven't all been moved into place
PARTIAL = ".partial-"  # starts the name of anything unfinished, which only a kill leaves behind
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Inside `together`: the folder, and where its new files wait.
_staging: ContextVar[tuple[Path, Path] | None] = ContextVar("staging", default=None)


class DiskFullError(VLMLensError, OSError):
    """A disk, a quota or the largest size of a file ran out."""


@contextmanager
def full_disk(path: PathLike) -> Iterator[None]:
    """Gives one error for the several ways in which libraries report that a write found no room."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VLMLensError) or (code := _no_room(error)) is None:
            raise
        full = DiskFullError(
            f"Can't write {path}: {os.strerror(code)}. What was saved before is unchanged. "
            "Free some space, or choose another disk."
        )
        full.errno = code
        raise full from error


def _no_room(error: BaseException) -> int | None:
    code = getattr(error, "errno", None)
    if rust := re.search(r"\(os error (\d+)\)", str(error)):  # safetensors and tokenizers
        code = int(rust[1])
    elif re.search(r"PytorchStreamWriter failed writing|inline_container.*unexpected pos", str(error)):
        code = errno.ENOSPC  # torch.save drops the reason
    return code if code in NO_ROOM else None


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Gives a scratch path that takes the place of `path` only if the block ends well."""
    with full_disk(path):
        target = _staged(Path(path).expanduser(), "new")
        target.parent.mkdir(parents=True, exist_ok=True)
        settle(target.parent)
        scratch = target.with_name(f"{_unique()}{target.suffix}")
        try:
            yield scratch
            flush_file(scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def together(folder: PathLike, stale: Iterable[Path] = ()) -> Iterator[Path]:
    """All that `atomic` writes under `folder` in this block lands at its end, or none of it does.

    Until then readers see the earlier files. `stale` files go at the same moment, unless they are written anew.
    It gives the place where the new files wait.
    """
    folder = Path(folder).expanduser().resolve()
    stage = folder / _unique()
    token = _staging.set((folder, stage))
    try:
        with full_disk(folder):
            (stage / "new").mkdir(parents=True)
            _mark(stale)
            yield stage / "new"
            for new in files_under(stage / "new"):
                (folder / new).parent.mkdir(parents=True, exist_ok=True)
                (stage / "stale" / new).unlink(missing_ok=True)
            settle(folder)
            stage.rename(folder / PENDING)  # from here on the save has happened
        settle(folder)
    finally:
        _staging.reset(token)
        shutil.rmtree(stage, ignore_errors=True)


def settle(folder: Path) -> None:
    """Moves a finished save's files into place. The next writer does, if this one is killed just here."""
    pending = folder / PENDING
    if not pending.is_dir() or pending.is_symlink():
        return
    for part in ("stale", "new"):
        for name in files_under(pending / part):
            source = pending / part / name
            target = folder / name
            # A folder from elsewhere may hold links that lead out of it.
            if all(path.parent.resolve().is_relative_to(folder.resolve()) for path in (source, target)):
                with suppress(FileNotFoundError):  # another process got there first
                    target.unlink() if part == "stale" else source.replace(target)
    shutil.rmtree(pending, ignore_errors=True)


def find_current(path: Path) -> Path:
    """Where a reader finds this file, though its save was killed before all was in place. It moves nothing."""
    for folder in path.parents[:2]:  # a save has files in its folder and in subfolders
        name = path.relative_to(folder)
        waiting = folder / PENDING / "new" / name
        if waiting.is_file() or (folder / PENDING / "stale" / name).is_file():
            return waiting  # which for a file that the save removed doesn't exist
    return path


def flush_folder(folder: Path) -> None:
    """For files that a library wrote: some file systems report a lack of room only now."""
    for name in files_under(folder):
        flush_file(folder / name)


def _staged(path: Path, part: str) -> Path:
    """Where `path` waits inside `together`. Elsewhere, itself."""
    if staging := _staging.get():
        folder, stage = staging
        place = path.parent.resolve() / path.name
        if place.is_relative_to(folder) and not place.is_relative_to(stage):
            return stage / part / place.relative_to(folder)
    return path


def _mark(stale: Iterable[Path]) -> None:
    for path in stale:
        if path.is_file() and (mark := _staged(path, "stale")) != path:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def files_under(folder: Path) -> list[Path]:
    return sorted(Path(at, name).relative_to(folder) for at, _, names in os.walk(folder) for name in names)


def flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _unique() -> str:
    return f"{PARTIAL}{uuid.uuid4().hex[:12]}"
