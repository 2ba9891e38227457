"""Where remote jobs go, and how large and patient they are."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from platformdirs.unix import Unix
from pydantic import Field, FiniteFloat, NonNegativeFloat, PlainValidator, TypeAdapter, ValidationError

from vlm_lens.errors import InputError

LOCAL = "local"
# NDIF's defaults for the memory that a model's process may take beyond its weights.
PADDING_FACTOR = 0.15
PADDING_BIAS = 500 * 2**20
SIZE: TypeAdapter[float] = TypeAdapter(Annotated[FiniteFloat, Field(ge=0)])
Bytes = Annotated[
    int, PlainValidator(lambda value: int(SIZE.validate_python(value)))
]  # so that "4e8" will do


@dataclass(frozen=True)
class Remote:
    """Pass as `vl.load(name, remote=vl.Remote(...))`. `remote=True` means these defaults.

    Attributes:
        host: nnsight's by default: NDIF_HOST, its configuration file, or else the public service.
        sandbox: Asks a server of your own for the sandbox that ordinary keys get.
        job_seconds: A job hands back what it has after this long, and the next one goes on.
        job_bytes: The most that a job uploads, and that its reply may grow to.
        server_bytes: Memory that a job may use beside the model. 0 means what NDIF leaves by default: 15% of
            the model's size in bfloat16, plus 500 MiB.
        deadline: Seconds after its upload at which a job is given up. They cover its queue, run and download.
        retry_seconds: How long faults that may pass are retried.
        checkpoints: The folder in which a run without `out=` keeps its finished jobs until it has ended.
        send_files: Whether a photo may go as its JPEG or PNG file, which is smaller than its pixels.

    Raises:
        InputError: If a value isn't of its setting's kind, or a number is negative.
    """

    host: str | None = None
    sandbox: bool = False
    job_seconds: NonNegativeFloat = 600
    job_bytes: Bytes = 200_000_000
    server_bytes: Bytes = 0
    deadline: NonNegativeFloat = 7200
    retry_seconds: NonNegativeFloat = 120
    checkpoints: str | os.PathLike[str] | None = None
    send_files: bool = True

    def __post_init__(self) -> None:
        # Pydantic's own classes would raise its error, and users catch ours.
        for name, kind in get_type_hints(Remote, include_extras=True).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, TypeAdapter(kind).validate_python(value))
            except ValidationError as error:
                raise InputError(f"Can't set {name} to {value!r}. {error.errors()[0]['msg']}.") from None
        if self.host not in (None, LOCAL) and not str(self.host).startswith(("http://", "https://")):
            raise InputError(f"A host starts with http:// or https://, or is 'local', but got {self.host!r}.")

    def changed(self, assignments: list[str]) -> Remote:
        """With settings from the command line, as NAME=VALUE."""
        changes: dict[str, Any] = {}
        for assignment in assignments:
            name, _, text = assignment.partition("=")
            if name not in vars(self):
                raise InputError(f"Can't set {name} to {text!r}. The settings are {', '.join(vars(self))}.")
            changes[name] = text
        return replace(self, **changes)

    @property
    def folder(self) -> Path:
        """`checkpoints`, or by default the same folder on every system."""
        return (
            Unix("vlm_lens").user_cache_path / "jobs" if self.checkpoints is None else Path(self.checkpoints)
        )


def with_budget(remote: Remote, parameters: int) -> Remote:
    """With `server_bytes` settled, for a model of that many parameters."""
    left = int(PADDING_FACTOR * 2 * parameters) + PADDING_BIAS
    return replace(remote, server_bytes=remote.server_bytes or left)


def as_remote(remote: Any) -> Remote | None:
    if remote is None or isinstance(remote, bool):
        return Remote() if remote else None
    if not isinstance(remote, Remote | str):
        raise InputError(f"remote is True, 'local', a server's address or a vl.Remote, not {remote!r}.")
    return remote if isinstance(remote, Remote) else Remote(remote)
