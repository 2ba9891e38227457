"""What `--dry-run` prints."""

from __future__ import annotations

from collections.abc import Callable

import torch

from vlm_lens.errors import VLMLensError
from vlm_lens.local_plan import without_server
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.remote.estimate import Estimate


def print_plans(
    model: HookedVLM,
    plan: Callable[[HookedVLM], Estimate],
    remote: bool,
    dtype: str | None,
    device: str | None,
) -> None:
    """The plan of a remote model, and without `remote` that of its local twin too. The rest are the flags."""
    if remote:
        print(plan(model))
        return
    try:
        print(f"\nWith --remote:\n{plan(model)}")
    except VLMLensError as error:  # if that is no matter of servers, the local plan raises it again
        print(f"\nWith --remote, this would be refused. {error}")
    on_cpu = device == "cpu" or (device is None and not torch.cuda.is_available())
    local = plan(without_server(model, dtype or ("float32" if on_cpu else None)))
    where = "on the CPU (--device cuda plans for a GPU)" if on_cpu else f"on {device or 'the GPU'}"
    print(f"\nLocally, {where}:\n{local}")
