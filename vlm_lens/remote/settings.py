"""Where remote jobs go, and how large and patient they are."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from vlm_lens.errors import InputError

LOCAL = "local"


@dataclass(frozen=True)
class Remote:
    """Pass as `vl.load(name, remote=vl.Remote(...))`. `remote=True` means these defaults.

    host           nnsight's by default: NDIF_HOST, its configuration file, or else the public service
    sandbox        asks a server of your own for the sandbox that ordinary keys get
    job_seconds    a job hands back what it has after this long, and the next one goes on
    job_bytes      the most that a job uploads, and that its reply may grow to
    server_bytes   memory that a job may use beside the model
    deadline       seconds after which a job that hasn't finished is given up, queue included
    retry_seconds  how long faults that may pass are retried
    checkpoints    the folder in which finished jobs wait until their run has ended
    """

    host: str | None = None
    sandbox: bool = False
    job_seconds: float = 600
    job_bytes: int = 200_000_000
    server_bytes: int = 8_000_000_000
    deadline: float = 7200
    retry_seconds: float = 120
    checkpoints: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.host not in (None, LOCAL) and not str(self.host).startswith(("http://", "https://")):
            raise InputError(f"A host starts with http:// or https://, or is 'local', but got {self.host!r}.")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in ("int", "float") and not (isinstance(value, int | float) and value >= 0):
                raise InputError(f"{field.name} must be a number that isn't negative, not {value!r}.")

    def changed(self, assignments: list[str]) -> Remote:
        """With settings from the command line, as NAME=VALUE."""
        kinds, changes = {field.name: str(field.type) for field in fields(self)}, {}
        readers: dict[str, Any] = {
            "bool": ["false", "true"].index,
            "float": float,
            "int": lambda x: int(float(x)),
        }
        for name, _, text in (assignment.partition("=") for assignment in assignments):
            try:
                changes[name] = readers.get(kinds[name], str)(text)
            except (KeyError, ValueError, OverflowError):
                raise InputError(
                    f"Can't set {name} to {text!r}. The settings are {', '.join(kinds)}."
                ) from None
        return replace(self, **changes)

    @property
    def folder(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache / "vlm_lens" / "jobs" if self.checkpoints is None else Path(self.checkpoints)


def as_remote(remote: Any) -> Remote | None:
    if remote is None or isinstance(remote, bool):
        return Remote() if remote else None
    if not isinstance(remote, Remote | str):
        raise InputError(f"remote is True, 'local', a server's address or a vl.Remote, not {remote!r}.")
    return remote if isinstance(remote, Remote) else Remote(remote)
