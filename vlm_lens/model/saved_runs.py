"""Probes and sweeps that have an `out=`: they claim it, resume in it, and leave their results there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from vlm_lens.engine.plan import Plan
from vlm_lens.model.feeding import Options, read_data, sample_digest
from vlm_lens.model.hook_calls import Hookable
from vlm_lens.model.run import Run, carry_out, run_key, warn_of_notes
from vlm_lens.results import store
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike
from vlm_lens.storage.fingerprints import fingerprint
from vlm_lens.storage.outputs import Output, claim

Present = Callable[[Run], dict[str, Result]]


def measure(
    model: Hookable,
    plans: list[Plan],
    data: Any,
    options: Options,
    present: Present,
    as_returned: Callable[[dict[str, Result]], Any],
    out: PathLike | None,
    overwrite: bool,
    presented_as: Any,
) -> Any:
    """Runs each plan over the data, and returns what `as_returned` makes of all their results, by name.

    `presented_as` is whatever shapes the results, beside the plans. It tells one run from another too.
    """
    found: dict[str, Result] = {}

    def run_plans(output: Output | None) -> list[Run]:
        runs = []
        for number, plan in enumerate(plans):
            where: dict[str, Any] = (
                {"folder": output.work / str(number), "take_over": output.take_over} if output else {}
            )
            run = carry_out(
                model,
                plan,
                data,
                options,
                export=True,
                present=lambda part: as_returned(found | present(part)),
                **where,
            )
            found.update(present(run))
            runs.append(run)
        return runs

    if out is None:
        run_plans(None)
        return as_returned(found)
    with claim(out, run_key(model, [plans, presented_as], options), overwrite=overwrite) as output:
        if overwrite and isinstance(data, Iterator):  # it couldn't be read again if its samples were others
            output.take_over("its samples can't be compared")
        if output.finished and (saved := _saved_results(model, data, options, output)):
            return as_returned(saved)
        try:
            runs = run_plans(output)
        finally:
            output.also_known_as(
                run_key(model, [plans, presented_as], options)
            )  # a probe may have counted or cached as it ran
        for result in found.values():
            result.meta["samples_digest"] = fingerprint([one.digest for one in runs[0].part.seen])
        returned = as_returned(found)
        store.publish(returned, output)
    return returned


def _saved_results(model: Hookable, data: Any, options: Options, output: Output) -> dict[str, Result] | None:
    """The results of the same call, if its samples were these too."""
    saved, _ = store.load(output.path)
    samples, _ = read_data(model.adapter, data, options)
    digest = fingerprint([sample_digest(model.adapter, sample) for sample in samples])
    if any(result.meta.get("samples_digest") != digest for result in saved.values()):
        output.take_over("it had other samples")
        return None
    for result in saved.values():
        warn_of_notes(result)
    return saved
