"""Advice that several probes' notes share."""

from __future__ import annotations

from collections.abc import Sequence


def advise_more_tokens(kinds: Sequence[str], argument: str) -> str:
    """How to give a probe more tokens of these kinds, which it takes as `argument`."""
    if "generated" in kinds:  # such a probe follows the model's own reply, whatever answer a record has
        return "Ask for a longer reply, by the prompt or with generate={'min_new_tokens': 20}."
    if "image" in kinds:
        return "Use larger photos, or the vision tower's sites."
    return f"Give a caption as the answer, or use {argument}=('text', 'generated')."
