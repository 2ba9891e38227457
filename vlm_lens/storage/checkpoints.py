"""Unfinished work, kept as parts of a mergeable state. This is how every run resumes, and how processes share one."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from vlm_lens.storage.files import open_tensors, to_json, unless_damaged, write_tensors
from vlm_lens.storage.fingerprints import fingerprint

KIND = "part"
FORMAT = 1
DETAILS = " details"  # as a tensor, since safetensors limits the size of a header
SHARE = 0.05  # of the time so far: the most that a kill loses, and that saving takes
LONGEST_WAIT = 300  # seconds


class Checkpoints:
    """A folder of parts, each of which covers some of a run's items. Any process may add one at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._started = monotonic()
        self._next_save = self._started

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed to be worth a save."""
        return monotonic() >= self._next_save

    def save(
        self, name: str, covered: Sequence[str], tensors: Mapping[str, Tensor], details: Any = None
    ) -> None:
        """Writes a part, in place of any of the same name, so that a growing state takes one file."""
        began = monotonic()
        if details is not None:
            text = bytearray(to_json(details).encode())
            tensors = {**tensors, DETAILS: torch.frombuffer(text, dtype=torch.uint8)}
        write_tensors(self.folder / f"{fingerprint(name)}.safetensors", KIND, FORMAT, tensors, list(covered))
        now = monotonic()
        self._next_save = now + max((now - began) / SHARE, min(SHARE * (now - self._started), LONGEST_WAIT))

    def covered(self) -> set[str]:
        """The items that the parts cover."""
        return {item for _, covered in self._files() for item in covered}

    def parts(self) -> Iterator[tuple[dict[str, Tensor], Any]]:
        """Each part's tensors and details."""
        for path, _ in self._files():
            with open_tensors(path, KIND, FORMAT) as (file, _):
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            text = tensors.pop(DETAILS, None)
            yield tensors, None if text is None else json.loads(text.numpy().tobytes())

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _files(self) -> Iterator[tuple[Path, list[str]]]:
        """Passes over damaged files, and any that repeats an item, as two runs at once could leave."""
        seen: set[str] = set()
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            covered = None
            with unless_damaged(), open_tensors(path, KIND, FORMAT) as (_, header):
                covered = header
            if covered is not None and seen.isdisjoint(covered):
                seen.update(covered)
                yield path, covered
