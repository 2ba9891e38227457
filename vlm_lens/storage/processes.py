"""Sharing a run between the processes of `accelerate launch`. Their numbers meet only through files."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

from vlm_lens.errors import VLMLensError

Item = TypeVar("Item")


def is_launched() -> bool:
    """Whether a launcher started this process with others."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class Processes:
    """This process among the others. It is alone unless a launcher started it, or if it asks to be."""

    def __init__(self, alone: bool = False) -> None:
        self.rank = 0
        self.count = 1
        self._state = None
        if is_launched() and not alone:
            import torch
            from accelerate import PartialState

            cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
            # One process may wait hours for another's share of the searches.
            self._state = state = PartialState(cpu=cpu, timeout=timedelta(days=7))
            self.rank = state.process_index
            self.count = state.num_processes

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> Any:
        """This process's own device, or None when it is alone."""
        return None if self._state is None else self._state.device

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's block of a list that all have made alike, from files that none may touch till then."""
        self.wait()
        start = math.ceil(len(items) * self.rank / self.count)
        end = math.ceil(len(items) * (self.rank + 1) / self.count)
        return items[start:end]

    def on_main(self, work: Callable[[], Item]) -> Item:
        """Once all have got here, the main process does the work, and all get its answer or its error."""
        if self._state is None:
            return work()
        from accelerate.utils import gather_object

        self.wait()
        answer = None
        failure = None
        if self.is_main:
            try:
                answer = work()
            except (VLMLensError, OSError) as error:
                failure = error
        answer, failure = gather_object([(answer, failure)])[0]
        if failure:
            raise failure
        return cast(Item, answer)

    def total(self, value: float) -> float:
        """The sum over processes, once all have given theirs."""
        if self._state is None:
            return value
        from accelerate.utils import gather_object

        return float(sum(gather_object([value])))

    def wait(self) -> None:
        if self._state is not None:
            self._state.wait_for_everyone()
