"""What a sweep measures of each pass: an answer's log-probability, a difference of logits, or the user's own."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.batch_context import BatchContext
from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import BatchMeasuring, answer_log_probability
from vlm_lens.errors import InputError


class LogitDifference:
    """Made by `vl.logit_difference`. Each side has one token id, or those of several spellings."""

    def __init__(self, right: list[int], wrong: list[int], name: str) -> None:
        self.right = right
        self.wrong = wrong
        self.__name__ = name

    def __call__(self, final: Float[Tensor, "pos d"], ctx: Context) -> Float[Tensor, ""]:
        return self.of(ctx.unembed(final[ctx.sample.last]))

    def of(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch"]:
        """Its value for the logits of the reply's first token."""
        return logits[..., self.right].logsumexp(-1) - logits[..., self.wrong].logsumexp(-1)

    def __repr__(self) -> str:
        return self.__name__


class Score(BatchMeasuring):
    """The objective. Without a forced answer it keeps to the token that the clean pass found likeliest."""

    reduce = "none"

    def __init__(self, sites: str, objective: Any, own_answers: bool) -> None:
        self.sites = sites
        self.given = objective
        self.own_answers = own_answers  # the samples', not the call's

    def read_batch(self, final: Float[Tensor, "batch pos d"], batch: BatchContext) -> list[dict[str, Tensor]]:
        contexts = batch.contexts
        finals = [row[:count] for row, count in zip(final, batch.counts, strict=True)]
        pairs = list(zip(finals, contexts, strict=True))
        if self.given is not None and not isinstance(self.given, LogitDifference):
            return [self._own(*pair) for pair in pairs]
        # One product for all, since the unembedding is the model's largest matrix.
        rows = [one[ctx.sample.predicting] for one, ctx in pairs]
        logits = contexts[0].unembed(torch.cat(rows)).split([len(one) for one in rows])
        return [self._of_logits(*pair) for pair in zip(logits, contexts, strict=True)]

    def measure_batch(self, readings: dict[str, Any], batch: BatchContext) -> list[dict[str, Tensor]]:
        return list(readings[self.sites])

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        if not readings["baseline"].isfinite():
            raise _not_one_number(readings["baseline"])
        return readings

    def _of_logits(self, logits: Float[Tensor, "predicting vocab"], ctx: Context) -> dict[str, Tensor]:
        fields = {"token_id": torch.tensor(-1)}
        if self.given is not None:
            return {**fields, "baseline": self.given.of(logits[0])}
        token = ctx.scratch.get("token_id")
        fields["baseline"] = answer_log_probability(logits, ctx.sample, token)
        if token is not None:
            return fields
        return fields | (
            _first_tokens(logits[0], ctx) if ctx.sample.forced else {"token_id": logits.argmax()}
        )

    def _own(self, final: Float[Tensor, "pos d"], ctx: Context) -> dict[str, Tensor]:
        if self.own_answers and ctx.sample.forced and "token_id" not in ctx.scratch:
            self._refuse_reading_past(final, ctx)
        return {"baseline": self._objective(final, ctx), "token_id": torch.tensor(-1)}

    def _objective(self, final: Float[Tensor, "pos d"], ctx: Context) -> Float[Tensor, ""]:
        value = torch.as_tensor(self.given(final, ctx))
        if value.numel() != 1:
            raise _not_one_number(value)
        return value.reshape(())

    def _refuse_reading_past(self, final: Float[Tensor, "pos d"], ctx: Context) -> None:
        """An objective that reads `final[-1]` means the next token, and a gold answer would move that."""
        changed = torch.cat([final[:-1], final[-1:].roll(1, -1) * 2])
        value = self._objective(final.clone(), ctx)
        if value.isfinite() and self._objective(changed, ctx) != value:
            raise InputError(
                f"The objective reads the last position, which in {ctx.sample_id} comes after the sample's answer. "
                'Read final[ctx.sample.last], which predicts the reply, or pass answer="" to leave answers out.'
            )


def _not_one_number(value: Tensor) -> InputError:
    return InputError(f"A sweep's objective must be one finite number, but it gave {value!r:.80}.")


def _first_tokens(logits: Float[Tensor, " vocab"], ctx: Context) -> dict[str, Tensor]:
    """The log-probability of the answer's first token, and the likeliest other way to begin the same answer."""
    scores = logits.log_softmax(-1)
    first = int(ctx.sample.ids[ctx.sample.last + 1])
    others = torch.tensor(ctx.sample.respellings or [first]).to(scores.device)
    respelt, which = scores[others].max(0, keepdim=True)
    return {"first": scores[first], "respelt": respelt[0], "respelt_id": others[which][0]}
