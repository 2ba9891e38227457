"""What the engine asks of a probe's reducer, and the one definition of an answer's log-probability."""

from __future__ import annotations

from typing import Any

from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.context import Context
from vlm_lens.errors import InputError


class Reducer:
    """The part of a probe that runs beside the model. It turns activations into a small state that can be merged.

    Subclass it, or write a plain class with `sites`, `read`, `update`, `merge` and any of the other members.

    Attributes:
        sites: A name, glob or list of the sites to read, or a dict from those to their own `tokens`.
        tokens: The kinds of token to read, as for `vl.probe`.
        needs_grad: Whether `ctx.grad` has the gradient of `objective`.
        needs_generation: Whether the model generates, so that `tokens="last"` is each position that chooses a token.
        each_step: Whether `read` runs for each generation step, or each entry of a vector objective. A site's
            readings are then a list.
        sees_padding: Whether it gets the tokens of padding tiles too, as an edit does.
        one_job: Whether a server must take all the samples in one job, because the state is too large to come back
            before `export`.
    """

    sites: Any
    tokens: Any = "all"
    needs_grad: bool = False
    needs_generation: bool = False
    each_step: bool = False
    sees_padding: bool = False
    one_job: bool = False

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> Any:
        """What to keep of one sample's float32 activation at one site, until the sample ends."""
        raise NotImplementedError

    def update(self, state: Any, readings: dict[str, Any], ctx: Context) -> Any:
        """The state with one more sample, whose `readings` are by site. The first state is None."""
        raise NotImplementedError

    def merge(self, a: Any, b: Any) -> Any:
        """The state that one pass over a's samples and then b's would give. Jobs, shards and resuming rely on it."""
        raise NotImplementedError

    def export(self, state: Any) -> Any:
        """A last step, after all merging. A run that fits in one job takes it on the server."""
        return state

    def objective(self, final: Float[Tensor, "pos d"], ctx: Context) -> Tensor:
        """What is differentiated, from the last block's output: by default the answer's log-probability."""
        return answer_log_probability(ctx.unembed(final[ctx.sample.predicting]), ctx.sample)


REQUIRED = ("sites", "read", "update", "merge")


def as_reducer(given: Any, name: str) -> Reducer:
    """A `Reducer` with the members of a plain class's instance."""
    if isinstance(given, type):
        raise InputError(f"This probe is a class. Pass an instance: {given.__name__}().")
    if missing := [member for member in REQUIRED if not hasattr(given, member)]:
        raise InputError(
            f"{name!r} isn't a probe: it lacks {', '.join(missing)}. Decorate a function with @vl.probe(sites=...), "
            "and pass edits as edits=[...]."
        )
    if isinstance(given, Reducer):
        return given
    reducer = Reducer()
    for member in ("sites", *vars(Reducer)):
        if not member.startswith("_") and hasattr(given, member):
            setattr(reducer, member, getattr(given, member))
    return reducer


def answer_log_probability(
    logits: Float[Tensor, "predicting vocab"], sample: Tokens, token: int | None = None
) -> Float[Tensor, ""]:
    """Of the forced answer, or without one of `token`, which by default is the likeliest.

    The logits are those at `sample.predicting`.
    """
    scores = logits.float().log_softmax(-1)
    if sample.forced:
        return scores.gather(-1, sample.ids[-sample.forced :, None].to(scores.device)).sum()
    return scores.max() if token is None else scores[0, token]
