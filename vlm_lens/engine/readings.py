"""What one probe has read of a batch, a sample at a time or all at once, until the batch ends."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.padding import PaddedIndex
from vlm_lens.engine.plan import Reader, Request
from vlm_lens.engine.source import Source
from vlm_lens.errors import InputError, SiteError

CPU = torch.device("cpu")


class Readings:
    """A pass calls `read` at each site and step, `read_gradient` after each backward pass, and then `gather`."""

    def __init__(self, name: str, reader: Reader, source: Source) -> None:
        self.name = name
        self.reader = reader
        self.reducer = reader.reducer
        self.source = source
        self.found: dict[Any, list[tuple[int, Any]]] = {}  # the reducer's readings, each with its step
        self.waiting: dict[Any, list[Any]] = {}  # activations that wait for a gradient or for the reply's end

    def read(self, site: Site, tokens: tuple[str, ...], x: Any, step: int) -> None:
        raise NotImplementedError

    def read_gradient(self, site: Site, grad: Tensor, entry: int, entries: list[int]) -> None:
        """`entries` is the length of each sample's objective."""
        raise NotImplementedError

    def gather(self) -> list[Any]:
        """For each sample, what the reducer's `update` gets. Nothing is held afterwards."""
        raise NotImplementedError

    def _waits(self, site: Site) -> bool:
        return site in self.reader.graded or (self.reader.needs_generation and not self.reducer.each_step)

    def _steps(self, item: int) -> int:
        """How many of the batch's steps this probe reads for a sample."""
        reads_last = self.reducer.answer_or_reply and self.reducer.each_step
        return self.source.passes[item] if reads_last else self.source.steps(item)

    def _choose(self, site: Site, item: int, tokens: tuple[str, ...], step: int) -> Tensor:
        rows = self.source.rows
        choose = rows.choose_to_edit if self.reducer.sees_padding else rows.choose
        return choose(site, item, tokens, step)

    def _keep(self, key: Any, step: int, reading: Any) -> None:
        if not step:  # starting afresh lets plain hooks be run again
            self.found[key] = []
        self.found.setdefault(key, []).append((step, reading))

    def _no_tokens(self, item: int, request: Request) -> SiteError:
        return no_tokens(f"The probe {self.name!r}", self.source.whole[item], request)


class SampleReadings(Readings):
    """For a reducer with `read`. They are held by site and item."""

    def read(self, site: Site, tokens: tuple[str, ...], x: Any, step: int) -> None:
        for item in range(len(self.source.samples)):
            if not len(index := self._choose(site, item, tokens, step)):
                continue
            value = self.source.take(site, x, item, index, step)
            if self._waits(site):
                self.waiting.setdefault((site.name, item), []).append((step, index, value))
            else:
                context = self.source.context(item, site, index, step, value.device)
                self._keep((site.name, item), step, self.reducer.read(value, context))

    def read_gradient(self, site: Site, grad: Tensor, entry: int, entries: list[int]) -> None:
        for item, count in enumerate(entries):
            if entry >= count or (site.name, item) not in self.waiting:
                continue
            _, index, value = self.waiting[site.name, item][-1]
            context = self.source.context(item, site, index, 0, value.device)
            context.step = entry
            context.grad = self.source.take(site, grad, item, index, 0)
            self._keep((site.name, item), entry, self.reducer.read(value.clone(), context))

    def gather(self) -> list[Any]:
        requests = self.reader.requests
        return [
            {request[0].name: self._finished(item, request) for request in requests}
            for item in range(len(self.source.samples))
        ]

    def _finished(self, item: int, request: Request) -> Any:
        site, _ = request
        found = self.found.pop((site.name, item), [])
        waiting = self.waiting.pop((site.name, item), [])
        if site not in self.reader.graded:
            steps = self._steps(item)
            found = [(step, reading) for step, reading in found if step < steps]
            if pieces := [(index, value) for step, index, value in waiting if step < steps]:
                return self._read_whole(site, item, pieces)
        if not found:
            raise self._no_tokens(item, request)
        return [reading for _, reading in found] if self.reducer.each_step else found[0][1]

    def _read_whole(self, site: Site, item: int, pieces: list[tuple[Tensor, Tensor]]) -> Any:
        """Reads the tokens of all generation steps as one activation."""
        indices, values = zip(*pieces, strict=True)
        context = self.source.context(item, site, torch.cat(indices), 0, values[0].device)
        width = len(context.key_patches) if site.keys == "sequence" else values[0].shape[-1]
        return self.reducer.read(torch.cat([_with_width(value, width, site) for value in values]), context)


class BatchReadings(Readings):
    """For a reducer with `read_batch`. They are held by site."""

    entries: list[int] | None = None

    def read(self, site: Site, tokens: tuple[str, ...], x: Any, step: int) -> None:
        indices = [self._choose(site, item, tokens, step) for item in range(len(self.source.samples))]
        if not self.reader.needs_generation or (self.reducer.each_step and any(map(len, indices))):
            self._require_tokens(indices, (site, tokens))
        if not any(map(len, indices)):
            return
        choice = self._choice(site, tokens, step)
        value = self.source.take_batch(site, x, indices, step, choice)
        if self._waits(site):
            self.waiting.setdefault(site.name, []).append((step, indices, value, choice))
        else:
            batch = self.source.batch_context(self.name, site, indices, step, value.device, choice)
            self._keep(site.name, step, self.reducer.read_batch(value, batch))

    def read_gradient(self, site: Site, grad: Tensor, entry: int, entries: list[int]) -> None:
        self.entries = entries
        _, indices, value, choice = self.waiting[site.name][-1]
        batch = self.source.batch_context(self.name, site, indices, 0, value.device, choice)
        batch.step = entry
        batch.grad = self.source.take_batch(site, grad, indices, 0, choice, is_gradient=True)
        self._keep(site.name, entry, self.reducer.read_batch(value.clone(), batch))

    def gather(self) -> list[Any]:
        source = self.source
        sequences = [torch.arange(len(sample)) for sample in source.whole]
        batch = source.batch_context(self.name, None, sequences, 0, CPU, "sequences")
        if self.reducer.each_step:
            batch.steps = self.entries or self._steps_read()
        readings = {request[0].name: self._finished(request) for request in self.reader.requests}
        gathered: list[Any] = list(self.reducer.split(readings, batch))
        if len(gathered) != len(batch):
            raise InputError(
                f"`split` of the probe {self.name!r} must return one item for each of {len(batch)} samples, "
                f"not {len(gathered)}."
            )
        return gathered

    def _steps_read(self) -> list[int]:
        """How many of a site's readings are a sample's own. Those of "generated" begin at step 1."""
        by_site = [[step for step, _ in found] for found in self.found.values()]
        if len({steps[0] for steps in by_site}) > 1:
            raise InputError(
                f"The probe {self.name!r} reads only generated tokens at some sites and the prompt at others, so "
                "their steps don't line up. Make it two probes, or write `read` in place of `read_batch`."
            )
        read = max(by_site, key=len, default=[])
        counts = [sum(step < self._steps(item) for step in read) for item in range(len(self.source.samples))]
        if min(counts) < 1:
            raise self._no_tokens(counts.index(min(counts)), self.reader.requests[0])
        return counts

    def _finished(self, request: Request) -> Any:
        site, _ = request
        found = self.found.pop(site.name, [])
        waiting = self.waiting.pop(site.name, [])
        if site not in self.reader.graded:
            steps = max(map(self._steps, range(len(self.source.samples))))
            found = [(step, reading) for step, reading in found if step < steps]
            if waiting:
                return self._read_whole(request, waiting)
        if not found:
            raise self._no_tokens(0, request)
        return [reading for _, reading in found] if self.reducer.each_step else found[0][1]

    def _read_whole(self, request: Request, pieces: list[Any]) -> Any:
        """Reads the tokens of all generation steps as one activation."""
        site, tokens = request
        indices, places = self._own_tokens(pieces)
        self._require_tokens(indices, request)
        values = [value for _, _, value, _ in pieces]
        device = values[0].device
        batch = self.source.batch_context(
            self.name, site, indices, 0, device, self._choice(site, tokens, "all")
        )
        if site.keys == "sequence":
            width = max(len(ctx.key_patches) for ctx in batch.contexts)
            values = [_with_width(value, width, site) for value in values]
        own: PaddedIndex = batch.once("steps", lambda: PaddedIndex(places, device))
        return self.reducer.read_batch(own.take(torch.cat(values, 1)), batch)

    def _own_tokens(self, pieces: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Each sample's tokens until its reply ended, and their places once the padded pieces are joined."""
        indices: list[list[int]] = [[] for _ in self.source.samples]
        places: list[list[int]] = [[] for _ in self.source.samples]
        start = 0
        for step, chosen, value, _ in pieces:
            for item, index in enumerate(chosen):
                if step < self._steps(item):
                    indices[item] += index.tolist()
                    places[item] += range(start, start + len(index))
            start += value.shape[1]
        return _as_tensors(indices), _as_tensors(places)

    def _require_tokens(self, indices: list[Tensor], request: Request) -> None:
        for item, index in enumerate(indices):
            if not len(index):
                raise self._no_tokens(item, request)

    def _choice(self, site: Site, tokens: tuple[str, ...], step: int | str) -> tuple[Any, ...]:
        """Equal wherever the same tokens are read."""
        return (site.space, tokens, step, self.reducer.sees_padding)


def readings_of(name: str, reader: Reader, source: Source) -> Readings:
    return (BatchReadings if reader.reads_batches else SampleReadings)(name, reader, source)


def _as_tensors(lists: list[list[int]]) -> list[Tensor]:
    return [torch.tensor(numbers, dtype=torch.long) for numbers in lists]


def _with_width(value: Float[Tensor, "... given"], width: int, site: Site) -> Float[Tensor, "... width"]:
    """Earlier steps' patterns have fewer keys."""
    return torch.nn.functional.pad(value, (0, width - value.shape[-1]), value=site.absent)


def no_tokens(who: str, sample: Tokens, request: Request) -> SiteError:
    site, tokens = request
    hint = "Choose other tokens."
    if not sample.sizes and (site.space != "sequence" or "image" in tokens):
        hint = "Its prompt has no image."
    elif site.space != "sequence":
        hint = "This site holds only visual tokens."
    elif "image" in tokens:
        hint = "This model keeps them out of its sequence: read blocks.*.hook_visual."
    elif "generated" in tokens:
        hint = "The reply ended at once: pass generate={'min_new_tokens': 2}."
    elif "answer" in tokens:
        hint = "Give the sample an answer, and read it in a probe that doesn't follow the model's own reply."
    return SiteError(f"{who} found no {' or '.join(tokens)} tokens at {site.name} in {sample.id}. {hint}")
