"""`vl.testing.check`: runs every check on a model, and says which failed and why."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vlm_lens.errors import InputError, VLMLensError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.loading import wrap
from vlm_lens.model.placement import device_of, quantised
from vlm_lens.testing.checks import CHECKS, Trial


class CheckError(VLMLensError, AssertionError):
    """An adapter says something about a model that isn't so."""


@dataclass(repr=False)
class Report:
    """Each check's problem, or None where it passed. True if all passed."""

    problems: dict[str, str | None] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, problem in self.problems.items() if problem]

    def line(self, name: str) -> str:
        return f"FAILED  {name}: {problem}" if (problem := self.problems[name]) else f"ok      {name}"

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        return "\n".join(map(self.line, self.problems))


def check(
    model: Any, processor: Any = None, *, strict: bool = True, show: Callable[[str], Any] | None = None
) -> Report:
    """Tests an adapter against its model: a `HookedVLM`, or a Hugging Face model and its processor.

    Raises `CheckError` if a check fails, unless `strict=False`. `show` gets each line as it is ready.
    """
    model = model if isinstance(model, HookedVLM) else wrap(model, processor)
    if device_of(model.hf_model).type == "meta":
        raise InputError("The checks need the model's weights. Load it without `remote`.")
    trial = Trial(model)
    report = Report()
    for name, run in CHECKS.items():
        try:
            with torch.no_grad():
                report.problems[name] = run(trial)
        except Exception as error:  # a wrong adapter can fail in any way, and the other checks still help
            report.problems[name] = f"{type(error).__name__}: {error}"
        if report.problems[name] and quantised(model.hf_model):
            report.problems[name] = f"{report.problems[name]} (rounding may be why: check it unquantised)"
        if show:
            show(report.line(name))
    if strict and not report:
        lines = [f"{type(model.adapter).__name__} fails:", *map(report.line, report.failed)]
        raise CheckError("\n".join(lines))
    return report
