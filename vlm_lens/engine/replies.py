"""The reducer that every run which generates has beside its probes."""

from __future__ import annotations

from typing import Any

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Reducer

REPLIES = " replies"  # its name among the probes


class KeepReplies(Reducer):
    """Reads no site. Its state has each sample's id, and the token ids from the prompt's last to the reply's end."""

    sites = ()

    def update(self, state: Any, readings: dict[str, Any], ctx: Context) -> Any:
        state = [] if state is None else state
        sample = ctx.sample
        if sample.replied or not sample.forced:
            state.append((ctx.sample_id, sample.ids[sample.last :].tolist()))
        return state

    def merge(self, a: Any, b: Any) -> Any:
        return a + b
