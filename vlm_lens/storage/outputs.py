"""The one rule for an output that exists: it is claimed first, the same run resumes, and another is refused.

An output has a main file, which itself tells what run wrote it. Beside that file, hidden, are the lock while a run is
under way and the checkpoints of one that is unfinished.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_lens.errors import InputError
from vlm_lens.storage.atomic import PARTIAL, PathLike, files_under, full_disk, settle, together
from vlm_lens.storage.files import holds, read_run_keys, write_text
from vlm_lens.storage.processes import Processes, is_launched

PAGE = "index.html"
ALIAS = ".alias"  # ends the name of an empty file that gives unfinished work a second key
SIBLING_WAIT = 600  # seconds, for a script whose processes all save the same thing

_locked: ContextVar[frozenset[Path]] = ContextVar("locked", default=frozenset())


@dataclass(frozen=True)
class Earlier:
    """What a writer makes of a main file that is already there."""

    is_same: bool = False  # whether this run may replace it unasked, though it doesn't have this run's key
    files: Sequence[Path] = ()  # the others that belong to it, and so go when it does
    difference: str = ""


class Output:
    """A claimed output.

    Attributes:
        path: The folder or file that was asked for.
        file: Its main file.
        finished: Whether the main file is this run's.
        work: A hidden folder for this run's checkpoints, which may not exist yet.
        keys: Those of this run, for `write_tensors` to store in the main file.
    """

    def __init__(self, path: Path, file: Path, overwrite: bool | None, processes: Processes) -> None:
        self.path = path
        self.file = file
        self.overwrite = overwrite
        self.processes = processes
        self.finished = False
        self.keys: list[str] = []
        self._earlier_files: set[Path] = set()
        self._all_work = _hidden(file, "work")

    @property
    def work(self) -> Path:
        return self._all_work / self.keys[0]

    def take_over(self, reason: str) -> None:
        """For a run that has this one's key, but turns out to be another. Every process calls it.

        If it was finished, any checkpoints are from an attempt to replace it, and stay. Otherwise they go.

        Raises:
            InputError: With `reason`, unless the claim had `overwrite`.
        """
        self._refuse(f"{self.path} holds another run: {reason}")
        if not self.finished:
            self.processes.on_main(self._remove_work)
        self.finished = False

    def also_known_as(self, run: str) -> None:
        """Lets a claim with this key resume the run too."""
        if (key := _short(run)) in self.keys:
            return
        self.keys.append(key)
        if self.processes.is_main and self.work.is_dir():
            with suppress(OSError):  # this is called as a run fails, whose own error matters more
                (self.work / f"{key}{ALIAS}").touch()

    def require_free(self, *paths: Path) -> None:
        """Refuses, unless `overwrite`, to replace files that aren't the earlier run's."""
        for path in paths:
            check_writable(path)
            if path.exists() and path != self.file and path not in self._earlier_files:
                what = f" ({found})" if (found := holds(path.parent)) else ""
                self._refuse(f"{path.parent} holds {path.name}, which this run didn't write{what}")

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """What the block writes with `atomic` replaces the earlier run's files all at once. Then the work goes.

        Only the main process enters, as through `output.processes.on_main`.

        Yields:
            For a folder, where its new files wait, so that a library can write its own there.
        """
        if self.file == self.path:
            yield self.file.parent
        else:
            with together(self.path, stale=self._earlier_files) as waiting:
                yield waiting
                self.require_free(*(self.path / name for name in files_under(waiting)))
        self._remove_work()

    def _look(self, run: str | None, inspect: Callable[[Path], Earlier]) -> tuple[bool, list[str]]:
        """Refuses what is another run's, and gives `finished` and `keys`."""
        keys = [_short(run)] if run else []
        finished = False
        if self.file.exists():
            earlier = inspect(self.file)
            stored = read_run_keys(self.file)
            self._earlier_files = set(earlier.files)
            finished = earlier.is_same or any(key in stored for key in keys)
            if finished:
                keys += stored
            else:
                self._refuse(_describe(self.path, self.file, earlier.difference))
        for work in sorted(self._all_work.glob("*/")):
            known = [work.name, *(alias.stem for alias in work.glob(f"*{ALIAS}"))]
            if run and _short(run) in known:
                keys = known + keys
                continue
            if _has_checkpoints(work):
                self._refuse(f"{self.path} holds another run, which is unfinished")
            shutil.rmtree(work)
        return finished, list(dict.fromkeys(keys))

    def _refuse(self, found: str) -> None:
        if self.overwrite is None:
            raise InputError(f"{found}. Choose another path.")
        if not self.overwrite:
            raise InputError(
                f"{found}. Choose another path, or pass --overwrite (overwrite=True) to replace it."
            )

    def _remove_work(self) -> None:
        shutil.rmtree(self._all_work, ignore_errors=True)


@contextmanager
def claim(
    path: PathLike,
    run: str | None,
    *,
    overwrite: bool | None = False,
    main: str | None = None,
    inspect: Callable[[Path], Earlier] = lambda file: Earlier(),
) -> Iterator[Output]:
    """Holds an output for the length of the block.

    Args:
        path: A file, or with `main` a folder.
        run: The key of a run that is about to start, which every process of `accelerate launch` then claims. None
            saves what is already computed, in this process alone.
        overwrite: Whether another run is replaced. None is for writers that have no such option.
        main: The name of a folder's main file.
        inspect: Called with the main file, if it exists.

    Raises:
        InputError: If another process holds the output, it can't be written, or it is another run's.
    """
    path = Path(path).expanduser()
    output = Output(path, path / main if main else path, overwrite, Processes(alone=run is None))
    with _locking(output):
        output.finished, output.keys = output.processes.on_main(lambda: output._look(run, inspect))
        try:
            yield output
        finally:
            if output.processes.is_main and not _has_checkpoints(output._all_work):
                output._remove_work()


@contextmanager
def reserve(path: PathLike, *, overwrite: bool, main: str | None = None) -> Iterator[Output]:
    """For a command, before its model loads and so before its run has a key. `claim` follows within the block.

    Raises:
        InputError: As `claim` does, where that is certain already.
    """
    path = Path(path).expanduser()
    output = Output(path, path / main if main else path, overwrite, Processes())

    def look() -> None:
        if output.file.exists() and not read_run_keys(output.file):
            output._refuse(_describe(path, output.file))

    with _locking(output):
        output.processes.on_main(look)
        yield output


def check_page(path: PathLike, overwrite: bool) -> None:
    """A page that is asked for by name is only a view, and may replace another, but not a run's own index."""
    path = Path(path).expanduser()
    check_writable(path)
    if path.name.lower() == PAGE and path.exists() and holds(path.parent):
        Output(path, path, overwrite, Processes(alone=True))._refuse(_describe(path.parent, path))


def write_page(path: PathLike, html: str, overwrite: bool) -> None:
    check_page(path, overwrite)
    write_text(path, html)


def is_unfinished(file: Path) -> bool:
    """Whether a run has begun the output that has this main file, and not ended."""
    return _has_checkpoints(_hidden(file, "work"))


def check_writable(file: Path) -> None:
    nearest = next(parent for parent in file.absolute().parents if parent.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed. Choose another path.")
    if file.is_dir():
        raise InputError(f"{file} exists as a folder, where a file is to be written. Choose another path.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"You may not write in {nearest}. Choose another path.")


@contextmanager
def _locking(output: Output) -> Iterator[None]:
    """The main process locks the output, unless it has already. No lock or empty folder is left afterwards."""
    file = output.file
    path = _hidden(file.parent.resolve() / file.name, "lock")

    def lock() -> None:
        check_writable(file)
        for made in reversed([parent for parent in path.parents if not parent.exists()]):
            stack.callback(_remove_if_empty, made)
        wait = SIBLING_WAIT if is_launched() and output.processes.count == 1 else 0
        try:
            with full_disk(file), suppress(NotImplementedError):  # some cluster file systems have no locks
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, timeout=wait))
        except Timeout:
            raise InputError(
                f"Another run is writing to {output.path}. Wait for it, or choose another path."
            ) from None
        stack.callback(_remove_lock, path)
        settle(file.parent)

    with ExitStack() as stack:
        if path not in _locked.get():
            output.processes.on_main(lock)
            stack.callback(_locked.reset, _locked.set(_locked.get() | {path}))
        yield


def _remove_lock(path: Path) -> None:
    with suppress(OSError):  # Windows can't while it is held, and there filelock does
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _describe(path: Path, file: Path, difference: str = "") -> str:
    if difference:
        return f"{path} holds another run: {difference}"
    if path != file and (what := holds(path)):
        return f"{path} holds {what}, and {file.name} exists"
    return f"{file} exists, and isn't this run's"


def _has_checkpoints(work: Path) -> bool:
    return any(name.suffix != ALIAS and not name.name.startswith(PARTIAL) for name in files_under(work))


def _hidden(file: Path, suffix: str) -> Path:
    return file.with_name(f".{file.name}.{suffix}")


def _short(run: str) -> str:
    return hashlib.sha256(run.encode()).hexdigest()[:20]
