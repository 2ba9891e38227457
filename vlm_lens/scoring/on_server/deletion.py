"""What a trial deletes and measures. Its sample's metadata holds both."""

from __future__ import annotations

from jaxtyping import Bool, Float
from torch import Tensor

from vlm_lens.edits.on_server.selections import Numbered, Selection
from vlm_lens.engine.context import Context


class Listed(Selection):
    """The visual tokens that the trial lists under this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def choose(self, ctx: Context) -> Bool[Tensor, " token"]:
        return Numbered(ctx.metadata["deleted"][self.name]).choose(ctx)


def word_log_probability(final: Float[Tensor, "pos d"], ctx: Context) -> Float[Tensor, ""]:
    """Of the word with which the trial's answer ends."""
    count = ctx.metadata["word_tokens"]
    scores = ctx.unembed(final[-count - 1 : -1]).log_softmax(-1)
    return scores.gather(-1, ctx.sample.ids[-count:, None].to(scores.device)).sum()
