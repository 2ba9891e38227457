"""`HookedVLM`: the model as users hold it, with its inputs, probes, edits and sweeps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.utils.data import get_worker_info

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.adapters.sites import Selector
from vlm_lens.data.samples import Answer, Columns, Folder, Prompt, Sample
from vlm_lens.engine.edit import as_edits, plan_edits
from vlm_lens.engine.plan import Kinds
from vlm_lens.errors import InputError
from vlm_lens.model.batch_size import BatchSize
from vlm_lens.model.collecting import plan_collection, run_collect
from vlm_lens.model.feeding import Options
from vlm_lens.model.hook_calls import Hookable, Hooks
from vlm_lens.model.probing import run_probes
from vlm_lens.model.sweep_plan import Sweep
from vlm_lens.model.sweeping import run_sweep
from vlm_lens.results.activations.stored import Activations
from vlm_lens.results.collection import Results
from vlm_lens.results.result import Result
from vlm_lens.storage.atomic import PathLike


class HookedVLM(Hookable):
    """Made by `vl.load` or `vl.wrap`. Torch hooks are on the model only while one of these methods runs."""

    def __init__(self, hf_model: nn.Module, adapter: Adapter) -> None:
        super().__init__(hf_model, adapter)
        _allow_completion(type(self))

    # Inputs

    def prepare(
        self, images: Any = None, prompt: Prompt | None = None, *, answer: Answer | None = None
    ) -> Batch:
        """One sample, as a batch.

        Args:
            images: A photo, a list of photos for one prompt, or None for text alone.
            prompt: Text, which may have the model's chat template already, or chat messages.
            answer: A reply to force, as text or token ids. It follows the prompt that the model generates from.
        """
        items = images if isinstance(images, list | tuple) else [images]
        if any(isinstance(item, Sample | Mapping) for item in items):
            return self.prepare_batch(images, prompt, answer=answer)
        if images is None and prompt is None:
            raise InputError("Give a photo, a prompt, or both.")
        return self.prepare_batch([Sample(images, prompt)], answer=answer)

    def prepare_batch(
        self,
        data: Any,
        prompt: Prompt | None = None,
        *,
        answer: Answer | None = None,
        columns: Columns | None = None,
        image_folder: Folder | None = None,
    ) -> Batch:
        """Several samples, padded on the left. `answer` replaces their own, and "" leaves those out.

        The other arguments are those of `probe`.
        """
        batch = self.adapter.prepare_batch(
            data, prompt, answer=answer, columns=columns, image_folder=image_folder
        )
        return self._placed(batch)

    def collate(self, items: list[Prepared]) -> Batch:
        """Joins samples that are prepared already, such as some of `batch.prepared`."""
        return self._placed(self.adapter.collate(items))

    def _placed(self, batch: Batch) -> Batch:
        """On the model's device. A DataLoader's worker can't use a GPU, so its batches move when they are run."""
        return batch if get_worker_info() else batch.to(self.runner.device)

    # Probes

    def probe(
        self,
        data: Any,
        probes: Any,
        prompt: Prompt | None = None,
        *,
        edits: Iterable[Any] = (),
        generate: dict[str, Any] | None = None,
        batch_size: BatchSize = "auto",
        groupby: str | None = None,
        limit: int | None = None,
        early_stop: bool = True,
        progress: bool = True,
        skip_unreadable: bool = False,
        columns: Columns | None = None,
        image_folder: Folder | None = None,
        fwd_hooks: Hooks = (),
        out: PathLike | None = None,
        overwrite: bool = False,
    ) -> Results:
        """Runs any number of probes in one pass over each sample.

        A probe that follows generation gets the model's own reply, and the others get a sample's forced answer.

        Args:
            data: A photo, folder, question file, list, iterator or data set, of photos, records or `vl.Sample`s.
            probes: {name: probe}, a list of probes, or one.
            prompt: For samples without their own; "Describe the image." by default.
            edits: One edit or several, which act before probes read.
            generate: Settings for transformers' `generate`, where a probe follows the reply.
            batch_size: Samples in each forward pass. On a CUDA device "auto" is as many as fit, up to 32, and
                elsewhere it is 1.
            groupby: A field of the samples' metadata. Results gain an axis of that name.
            limit: Uses only the first so many samples.
            early_stop: Skips the layers that nothing reads.
            progress: Shows a progress bar.
            skip_unreadable: Passes over photos that can't be read, and lists them in `meta["skipped"]`.
            columns: From your names for a record's fields to ours, such as {"problem": "prompt"}.
            image_folder: Where the records' photos are.
            fwd_hooks: TransformerLens hooks for this run, on a local model.
            out: A folder for the results. The run keeps checkpoints there, and the same call resumes it.
            overwrite: Replaces another run in `out`.

        Returns:
            A result for each probe, by name.
        """
        options = Options(
            prompt=prompt,
            generate=generate,
            batch_size=batch_size,
            groupby=groupby,
            limit=limit,
            early_stop=early_stop,
            progress=progress,
            skip_unreadable=skip_unreadable,
            columns=columns,
            image_folder=image_folder,
        )
        with intervening(self, options, edits, fwd_hooks) as options:
            return run_probes(self, data, probes, options, out, overwrite)

    @property
    def partial(self) -> Any:
        """What the latest `probe` or `sweep` had measured when an interrupt or an error stopped it, or None."""
        return self._make_partial and self._make_partial()

    # Activations

    def collect(
        self,
        data: Any,
        sites: Selector | Mapping[str, Kinds],
        out: PathLike,
        *,
        tokens: Kinds = "all",
        pool: str | None = None,
        prompt: Prompt | None = None,
        edits: Iterable[Any] = (),
        generate: dict[str, Any] | None = None,
        batch_size: BatchSize = "auto",
        limit: int | None = None,
        progress: bool = True,
        skip_unreadable: bool = False,
        columns: Columns | None = None,
        image_folder: Folder | None = None,
        overwrite: bool = False,
    ) -> Activations:
        """Streams activations to disk in the model's precision, with an index of what each row is.

        Each sample is on disk as soon as it is finished, and the same call resumes.

        Args:
            data: As for `probe`, or labelled data such as `vl.data.coco_panoptic` gives.
            sites: A name, glob or list, or a dict from those to their own `tokens`.
            out: The folder.
            tokens: The kinds of token to keep, as for `vl.probe`.
            pool: None keeps a row for each token, and "mean" one for each sample. "grid" keeps one for each of the
                language model's visual tokens, onto which finer sites are averaged.
            prompt: As for `probe`.
            edits: As for `probe`.
            generate: Settings for the reply, with `tokens="generated"`.
            batch_size: As for `probe`.
            limit: As for `probe`.
            progress: As for `probe`.
            skip_unreadable: As for `probe`.
            columns: As for `probe`.
            image_folder: As for `probe`.
            overwrite: As for `probe`.

        Returns:
            What `vl.load_activations(out)` gives.

        Raises:
            SiteError: If a site is an attention pattern, or has none of these tokens in some sample.
            InputError: If `out` holds another run.

        Example:
            ```python
            stored = model.collect("photos/", "blocks.8.hook_resid_post", out="acts/", tokens="image")
            ```
        """
        options = Options(
            prompt=prompt,
            generate=generate,
            batch_size=batch_size,
            limit=limit,
            progress=progress,
            skip_unreadable=skip_unreadable,
            columns=columns,
            image_folder=image_folder,
            label="Collecting",
        )
        with intervening(self, options, edits) as options:
            plan = plan_collection(self, sites, tokens, pool, options)
            return run_collect(self, data, plan, options, out, overwrite)

    # Edits

    @contextmanager
    def edited(self, *edits: Any) -> Iterator[HookedVLM]:
        """Within this block, every forward pass, reply, probe and sweep has these edits. Blocks may be nested."""
        outer = self.edits
        added = [edit for given in edits for edit in as_edits(given)]
        if not added:
            raise InputError("Give at least one edit: with model.edited(vl.edits.ablate(model)).")
        plan_edits(added, self.sites)  # refuses a wrong site now
        self._check_edits(added)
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
        answer: Answer | None = None,
        by: str | Sequence[str] = "site",
        window: int = 1,
        method: str = "exact",
        strength: float = 1.0,
        objective: Callable[..., Tensor] | None = None,
        batch_size: BatchSize = "auto",
        limit: int | None = None,
        progress: bool = True,
        skip_unreadable: bool = False,
        columns: Columns | None = None,
        image_folder: Folder | None = None,
        edits: Iterable[Any] = (),
        fwd_hooks: Hooks = (),
        out: PathLike | None = None,
        overwrite: bool = False,
    ) -> Result:
        """How much an edit changes the log-probability of an answer: negative where it makes it less likely.

        Args:
            data: As for `probe`.
            edit: One edit, or {name: edit} to compare several.
            prompt: For samples without their own.
            answer: Text, token ids, or a list of spellings whose probabilities are summed. It replaces the
                samples' own, and "" leaves those out. Without any, the unedited model's likeliest next token.
            by: "site" applies the edit at each of its sites alone, "patch" to each visual token alone, and "head"
                to each attention head alone. "site" goes with either of the others, and () applies the edit whole.
            window: With "site", the edit acts in this many layers at once, centred on each site.
            method: "exact" runs each variant; "attribution" estimates all from one backward pass.
            strength: The share of the edit's change that is made.
            objective: `vl.logit_difference(...)`, or any `function(final, ctx)` of the last block's output [pos, d].
            batch_size: Rows in each forward pass, which are samples and variants of them.
            limit: As for `probe`.
            progress: As for `probe`.
            skip_unreadable: As for `probe`.
            columns: As for `probe`.
            image_folder: As for `probe`.
            edits: Other edits, which are on in every pass, the baseline's too.
            fwd_hooks: TransformerLens hooks that are on in every pass, on a local model.
            out: As for `probe`.
            overwrite: As for `probe`.

        Returns:
            Each sample's effects, with its unedited value as `result["baseline"]`.
        """
        options = Options(
            prompt=prompt,
            batch_size=batch_size,
            limit=limit,
            progress=progress,
            skip_unreadable=skip_unreadable,
            answer=answer,
            columns=columns,
            image_folder=image_folder,
        )
        with intervening(self, options, edits, fwd_hooks) as options:
            return run_sweep(
                self, data, Sweep(edit, by, method, strength, objective, window), options, out, overwrite
            )

    def forget(self) -> None:
        """Frees what is kept of recent photos, and `partial`."""
        self._towers.forget()
        self._make_partial = None

    def __repr__(self) -> str:
        adapter = self.adapter
        name = adapter.config.name_or_path or type(self.hf_model).__name__
        edits = f"{len(self.edits)} edit(s) on, " if self.edits else ""
        return (
            f"HookedVLM({name}, {adapter.paradigm.upper()}, {adapter.n_layers} layers of {adapter.d_model}, "
            f"{len(self.sites)} sites, {edits}{self.runner})"
        )


@contextmanager
def intervening(model: HookedVLM, options: Options, edits: Any, fwd_hooks: Hooks = ()) -> Iterator[Options]:
    """Attaches a run's hooks, and gives its options with its edits after those of any `with model.edited` block."""
    leftover = list(model.list_hooks(dir="fwd"))
    with model.hooks(fwd_hooks) if fwd_hooks else nullcontext():
        yield replace(options, edits=[*model.edits, *as_edits(edits)], leftover_hooks=leftover)


def require_model(model: Any) -> None:
    if not isinstance(model, HookedVLM):
        raise InputError(f"The first argument is the model, from vl.load or vl.wrap, not {model!r:.60}.")


def _allow_completion(kind: type) -> None:
    """IPython won't look through a torch module's attributes to complete `model.sites["`, unless it is told."""
    if "IPython" in sys.modules:
        with suppress(ImportError, KeyError, AttributeError):
            policy = import_module("IPython.core.guarded_eval").EVALUATION_POLICIES["limited"]
            policy.allowed_getattr.add(kind)
