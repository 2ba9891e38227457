"""`HookedVLM`: the model as users hold it, with its inputs, probes, edits and sweeps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.data.samples import Prompt, Sample, as_samples
from vlm_lens.errors import InputError
from vlm_lens.hooks import run, sweeping
from vlm_lens.hooks.decorators import as_edits
from vlm_lens.hooks.hookable import Hookable
from vlm_lens.hooks.local import LocalRunner
from vlm_lens.hooks.placement import device_of
from vlm_lens.hooks.planning import make_plan
from vlm_lens.results.collection import Results
from vlm_lens.results.result import Result


class HookedVLM(Hookable):
    """Made by `vl.load` or `vl.wrap`. Torch hooks are on the model only while one of these methods runs."""

    def __init__(self, hf_model: nn.Module, adapter: Adapter) -> None:
        super().__init__(hf_model, adapter)
        self.runner: Any = LocalRunner(self)
        self._partial: Callable[[], Any] | None = None
        _allow_completion(type(self))

    # Inputs

    def prepare(
        self, images: Any = None, prompt: Prompt | None = None, *, answer: str | None = None
    ) -> Batch:
        """One sample: a photo, a list of photos for one prompt, or None for text alone."""
        items = images if isinstance(images, list | tuple) else [images]
        if any(isinstance(item, Sample | Mapping) for item in items):
            return self.prepare_batch(images, prompt, answer=answer)
        if images is None and prompt is None:
            raise InputError("Give a photo, a prompt, or both.")
        return self.collate([self.adapter.prepare(Sample(images, prompt, answer))])

    def prepare_batch(self, data: Any, prompt: Prompt | None = None, *, answer: str | None = None) -> Batch:
        """Several samples, padded on the left. `data` is anything that `probe` takes."""
        samples = [
            s if s.answer is not None else replace(s, answer=answer) for s in as_samples(data, prompt)[0]
        ]
        if not samples:
            raise InputError("There are no samples to prepare.")
        return self.collate([self.adapter.prepare(sample) for sample in samples])

    def collate(self, items: list[Prepared]) -> Batch:
        batch = self.adapter.collate(items)
        if (device := device_of(self.hf_model)).type != "meta":
            batch.inputs = {name: value.to(device) for name, value in batch.inputs.items()}
            batch.head = self.head
        return batch

    # Probes

    def probe(
        self,
        data: Any,
        probes: Any,
        prompt: Prompt | None = None,
        *,
        edits: Iterable[Any] = (),
        generate: dict[str, Any] | None = None,
        batch_size: int = 1,
        groupby: str | None = None,
        limit: int | None = None,
        early_stop: bool = True,
        progress: bool = True,
        skip_unreadable: bool = False,
    ) -> Results:
        """Runs any number of probes in one pass over each sample.

        data      a photo, folder, list, iterator or Hugging Face data set, of photos, records or `vl.Sample`s
        probes    {name: probe}, a list of probes, or one
        prompt    for samples without their own; "Describe the image." by default
        generate  settings for transformers' `generate`, where a probe follows the reply
        groupby   a field of the samples' metadata: results gain an axis of that name

        `skip_unreadable` passes over photos that can't be read, and lists them in each result's meta["skipped"].
        """
        edits = [*self.edits, *as_edits(edits)]
        options = run.Options(prompt, edits, generate, batch_size, groupby, limit, early_stop, progress)
        return run.probe(self, data, probes, replace(options, skip_unreadable=skip_unreadable))

    @property
    def partial(self) -> Any:
        """What the latest `probe` or `sweep` had measured when an interrupt or an error stopped it, or None."""
        return self._partial and self._partial()

    # Edits

    @contextmanager
    def edited(self, *edits: Any) -> Iterator[HookedVLM]:
        """Within this block, every forward pass, reply, probe and sweep has these edits. Blocks may be nested."""
        outer, added = self.edits, [edit for given in edits for edit in as_edits(given)]
        if not added:
            raise InputError("Give at least one edit: with model.edited(vl.edits.ablate(model)).")
        make_plan(self.sites, {}, added)  # refuses a wrong site now
        run.check_edits(self, added)
        try:
            self.edits = (*outer, *added)
            yield self
        finally:
            self.edits = outer

    def sweep(
        self,
        data: Any,
        edit: Any,
        prompt: Prompt | None = None,
        *,
        answer: str | None = None,
        by: str | Sequence[str] = "site",
        method: str = "exact",
        strength: float = 1.0,
        objective: Callable[..., Tensor] | None = None,
        batch_size: int = 1,
        limit: int | None = None,
        progress: bool = True,
        skip_unreadable: bool = False,
    ) -> Result:
        """How much an edit changes the log-probability of an answer: negative where it makes it less likely.

        edit        one edit, or {name: edit} to compare several
        answer      for samples without their own; without any, the likeliest next token of the unedited model
        by          "site" applies the edit at each of its sites alone, and "patch" to each visual token alone;
                    ("site", "patch") does both, and () applies it whole
        method      "exact" runs each variant; "attribution" estimates all from one backward pass
        strength    the share of the edit's change that is made
        objective   `function(final, ctx)`, to measure another number of the last block's output [pos, d]
        batch_size  how many of a photo's patches are tried at once
        """
        options = run.Options(prompt, list(self.edits), None, batch_size, None, limit, True, progress)
        options = replace(options, answer=answer, skip_unreadable=skip_unreadable)
        return sweeping.sweep(self, data, sweeping.Sweep(edit, by, method, strength, objective), options)

    def forget(self) -> None:
        """Frees what is kept of recent photos, and `partial`."""
        self._towers, self._partial = {}, None

    def _keep_partial(self, make: Callable[[], Any] | None) -> None:
        self._partial = make and cache(make)

    def __repr__(self) -> str:
        model, adapter = self.hf_model, self.adapter
        name, dtype = (
            model.config.name_or_path or type(model).__name__,
            str(model.dtype).removeprefix("torch."),
        )
        edits = f"{len(self.edits)} edit(s) on, " if self.edits else ""
        return (
            f"HookedVLM({name}, {adapter.paradigm.upper()}, {adapter.n_layers} layers of {adapter.d_model}, "
            f"{len(self.sites)} sites, {edits}{dtype} on {device_of(model)})"
        )


def require_model(model: Any) -> None:
    if not isinstance(model, HookedVLM):
        raise InputError(f"The first argument is the model, from vl.load or vl.wrap, not {model!r:.60}.")


def _allow_completion(kind: type) -> None:
    """IPython won't look through a torch module's attributes to complete `model.sites["`, unless it is told."""
    if "IPython" in sys.modules:
        with suppress(ImportError, KeyError, AttributeError):
            policy = import_module("IPython.core.guarded_eval").EVALUATION_POLICIES["limited"]
            policy.allowed_getattr.add(kind)
