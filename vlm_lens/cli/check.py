"""`vlm-lens check`."""

from __future__ import annotations

from vlm_lens.cli import options


def check(
    model: options.Model,
    dtype: options.Dtype = None,
    device: options.Device = None,
    untiled: options.Untiled = False,
) -> None:
    """Does the adapter tell the truth about this model? Exits with 1 if not."""
    from vlm_lens import testing

    hooked = options.load_model(model, dtype, device, untiled)
    report = testing.check(hooked, strict=False, show=lambda line: print(line, flush=True))
    if not report:
        raise testing.CheckError(
            f"{len(report.failed)} of {len(report.problems)} checks failed. Don't rely on "
            f"{type(hooked.adapter).__name__} for this model until its adapter is mended."
        )
    print(f"All {len(report.problems)} checks passed.")
