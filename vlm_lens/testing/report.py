"""`vl.testing.check`: runs every check on a model, and says which failed and why."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm.auto import tqdm

from vlm_lens.errors import InputError, VLMLensError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.loading import wrap
from vlm_lens.model.memory import is_out_of_memory, out_of_memory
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
    model: Any,
    processor: Any = None,
    *,
    strict: bool = True,
    show: Callable[[str], Any] | None = None,
    progress: bool = True,
) -> Report:
    """Tests an adapter against its model, in little more memory than a forward pass of two samples takes.

    Args:
        model: A `HookedVLM`, or a Hugging Face model.
        processor: That of a Hugging Face model.
        strict: Whether a failed check raises.
        show: Gets each line of the report as it is ready.
        progress: Shows a progress bar, which names the check that is running.

    Returns:
        Each check's problem. The report is true if there is none.

    Raises:
        CheckError: A check failed.
        OutOfMemoryError: A check ran out of memory, which says nothing of the adapter.
    """
    model = model if isinstance(model, HookedVLM) else wrap(model, processor)
    if device_of(model.hf_model).type == "meta":
        raise InputError("The checks need the model's weights. Load it without `remote`.")
    trial = Trial(model)
    report = Report()
    with tqdm(total=len(CHECKS), desc="Checking", unit="check", leave=False, disable=not progress) as bar:
        for name, run in CHECKS.items():
            bar.set_postfix_str(name)
            with out_of_memory(
                f"checking that {name}", "Load the model with dtype='bfloat16' or untiled=True."
            ):
                report.problems[name] = _problem(run, trial)
            if show:
                with tqdm.external_write_mode():
                    show(report.line(name))
            bar.update()
    if strict and not report:
        lines = [f"{type(model.adapter).__name__} fails:", *map(report.line, report.failed)]
        raise CheckError("\n".join(lines))
    return report


def _problem(run: Callable[[Trial], str | None], trial: Trial) -> str | None:
    try:
        with torch.no_grad():
            problem = run(trial)
    except Exception as error:  # a wrong adapter can fail in any way, and the other checks still help
        if is_out_of_memory(error):
            raise
        problem = f"{type(error).__name__}: {error}"
    if problem and quantised(trial.model.hf_model):
        return f"{problem} (rounding may be why: check it unquantised)"
    return problem
