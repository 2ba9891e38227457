"""`Runner`: all that differs between a model whose weights are here and one on a server."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from jaxtyping import Int
from torch import Tensor

from vlm_lens.adapters.batch import Batch
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan, States
from vlm_lens.model.batch_size import BatchLimit
from vlm_lens.model.calls import Cache, Call
from vlm_lens.remote.on_server.trace_job import TraceJob
from vlm_lens.remote.settings import Remote


class Tally(Protocol):
    """Where a runner puts its work. Whenever it calls a method, `states` holds just the finished passes.

    Attributes:
        states: What the reducers have gathered. A sweep's also has the pass that is under way.
        total: The number of samples in the whole run, if that is known.
        limit: The batch size, which a runner may shrink if a batch doesn't fit.
        may_export: Whether these batches are the whole run, and its states are wanted exported.
        exported: Set by a runner that did export them.
    """

    states: States
    total: int | None
    limit: BatchLimit
    may_export: bool
    exported: bool

    def advance(self, passes: int) -> None:
        """That many more are in `states`."""

    def tell(self, status: str) -> None:
        """How the current job or sample stands."""


class Runner(Protocol):
    """Runs plans and hooked calls on a model. Its methods may be called in any order.

    Attributes:
        remote: The settings of the server, or None.
        checkpoints: Where runs that have no `out=` keep their work until they end, or None for nowhere.
    """

    remote: Remote | None
    checkpoints: Path | None

    @property
    def device(self) -> torch.device:
        """Where batches and cached activations are held."""

    @property
    def dtype(self) -> str:
        """The model's precision, as last seen."""

    @property
    def head(self) -> Head:
        """The final norm and output layer, if their weights are in this process."""

    @property
    def has_gradients(self) -> bool:
        """Whether plans may ask for gradients. A server's sandbox has none, and asking it costs a small job."""

    def run(self, plan: Plan, batches: Iterable[Batch], tally: Tally) -> None:
        """Puts every batch through the plan."""

    def forward(self, call: Call, cache: Cache | None = None) -> Tensor:
        """The logits under the attached hooks, or the stream where the call stops. It fills the cache."""

    def generate(self, call: Call, settings: dict[str, Any]) -> Int[Tensor, "batch pos"]:
        """The ids of prompt and reply, under the attached hooks."""

    def trace(self, call: Call, job: TraceJob) -> dict[str, Any]:
        """The variables that the job's block saves, when it runs inside an nnsight trace of the batch."""
