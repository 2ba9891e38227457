"""Holds back Ctrl-C, or Jupyter's stop button, during steps that mustn't be left half done."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt takes effect when the block ends. A second one doesn't wait."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[Any] = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        if len(held) > 1:
            usual(*arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if held:
        usual(*held[0])


class Undo(ExitStack):
    """An `ExitStack` whose unwinding an interrupt can't cut short."""

    def __exit__(self, *details: Any) -> bool | None:
        with uninterrupted():
            return super().__exit__(*details)
