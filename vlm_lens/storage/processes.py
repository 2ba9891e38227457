"""Sharing a study between the processes of `accelerate launch`. They meet only through files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

Item = TypeVar("Item")


class Processes:
    """This process among the others; alone, unless a launcher started it."""

    def __init__(self) -> None:
        self.rank, self.count, self._state = 0, 1, None
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            import torch
            from accelerate import PartialState

            cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
            # One process may wait hours for another's share of the searches.
            self._state = state = PartialState(cpu=cpu, timeout=timedelta(days=7))
            self.rank, self.count = state.process_index, state.num_processes

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> Any:
        """This process's own device, or None when it is alone."""
        return None if self._state is None else self._state.device

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part of a list that all have made alike, from files that none may touch till then."""
        self.wait()
        return items[self.rank :: self.count]

    def total(self, value: float) -> float:
        """The sum over processes, once all have given theirs."""
        if self._state is None:
            return value
        from accelerate.utils import gather_object

        return float(sum(gather_object([value])))

    def wait(self) -> None:
        if self._state is not None:
            self._state.wait_for_everyone()
