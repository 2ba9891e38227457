"""Decoding and preprocessing photos in worker threads, while the device runs the batches before them."""

from __future__ import annotations

import copy
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from vlm_lens.adapters.base import Adapter

T = TypeVar("T")
R = TypeVar("R")

MOST_WORKERS = 4
FEWEST_SAMPLES = 16  # fewer wouldn't repay copying the tokenizer for each worker


def count_workers(device: torch.device, samples: int) -> int:
    """None where the model runs on the CPU, since they would only take its cores."""
    if device.type == "cpu" or samples < FEWEST_SAMPLES:
        return 0
    return min(MOST_WORKERS, os.cpu_count() or 1)


def is_file(source: Any) -> bool:
    """Only these go to workers. An open file or a Pillow image has a position, and samples may share it."""
    return isinstance(source, str | bytes | os.PathLike)


def prefetched(
    work: Callable[[T], R], items: Iterable[T], may_go: Callable[[T], bool], workers: int, ahead: int
) -> Iterator[tuple[T, Callable[[], R]]]:
    """Each item in order, with a function that returns `work(item)` or raises its error.

    Workers do the items that `may_go` to them, at most `ahead` before their turn. The others are done when asked for.
    """
    if not workers:
        yield from ((item, partial(work, item)) for item in items)
        return
    pool = ThreadPoolExecutor(workers, "vlm-lens-prefetch")
    queue: deque[tuple[T, Callable[[], R]]] = deque()
    try:
        for item in items:
            queue.append((item, pool.submit(work, item).result if may_go(item) else partial(work, item)))
            if len(queue) > ahead:
                yield queue.popleft()
        while queue:
            yield queue.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


class Adapters(threading.local):
    """`own` is the adapter itself in the thread that made this, and in a worker a copy with its own tokenizer.

    A fast tokenizer keeps the padding of its latest call, so threads can't share one.
    """

    def __init__(self, adapter: Adapter, owner: int) -> None:
        self.own = adapter
        if threading.get_ident() != owner:
            self.own = copy.copy(adapter)
            self.own.processor = copy.copy(adapter.processor)
            self.own.processor.tokenizer = copy.deepcopy(adapter.processor.tokenizer)
