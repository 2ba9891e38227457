"""Objectives for `model.sweep`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from vlm_lens.data.samples import DEFAULT_PROMPT, Prompt, Sample
from vlm_lens.engine.objectives import LogitDifference
from vlm_lens.errors import InputError
from vlm_lens.model.hooked_vlm import HookedVLM, require_model

Side = str | int | Sequence[str | int]


def logit_difference(
    model: HookedVLM, right: Side, wrong: Side, prompt: Prompt | None = None
) -> LogitDifference:
    """The logit of `right` less that of `wrong`, as the reply's first token: an `objective` for `model.sweep`.

    Args:
        model: From `vl.load` or `vl.wrap`.
        right: A word of one token or a token's id, or a list of these, whose probabilities are summed.
        wrong: The same for the answer that it is set against.
        prompt: A word gets the space that a forced answer would. Give the prompt if it doesn't end as the
            model's chat template does.

    Raises:
        InputError: If a word is several tokens, or both sides have the same one.

    Example:
        ```python
        model.sweep(photo, edit, "Is there a cat?", objective=vl.logit_difference(model, "Yes", "No"))
        ```
    """
    require_model(model)
    ours = _token_ids(model, right, prompt)
    theirs = _token_ids(model, wrong, prompt)
    if shared := set(ours) & set(theirs):
        raise InputError(f"Both sides of the difference have the token {model.to_string(min(shared))!r}.")
    return LogitDifference(ours, theirs, f"logit({right!r}) - logit({wrong!r})")


def _token_ids(model: HookedVLM, side: Any, prompt: Prompt | None) -> list[int]:
    words = list(side) if isinstance(side, list | tuple) else [side]
    if not words or not all(
        isinstance(word, Integral) or (isinstance(word, str) and word.strip()) for word in words
    ):
        raise InputError(f"Each side is a word, a token's id or a list of them, not {side!r:.60}.")
    written, _ = model.adapter.write(Sample(None, DEFAULT_PROMPT if prompt is None else prompt))
    found = set()
    for word in words:
        ids, _ = model.adapter.answer_tokens(written, word if isinstance(word, str) else [int(word)])
        if len(ids) != 1:
            raise InputError(
                f"{word!r} is {len(ids)} tokens, {model.to_str_tokens(ids)}, and a logit is one token's. Give the "
                f"first one's id, {ids[0]}, or sweep once with each answer=."
            )
        found.add(ids[0])
    return sorted(found)
