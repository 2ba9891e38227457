"""A part of a run: the states of some consecutive samples, what is noted of each, and its checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from vlm_lens.engine.plain import flatten, unflatten
from vlm_lens.engine.plan import Plan, States
from vlm_lens.storage.checkpoints import Checkpoints
from vlm_lens.storage.files import to_json

OWN_PROMPTS = "(each sample's own)"


@dataclass
class Seen:
    """What a run notes of one sample.

    Attributes:
        name: As it was given, or made from its content.
        id: Its name in results, which is numbered if an earlier sample has it.
        digest: Of all that was given for it, where the run keeps checkpoints.
        fault: Why it was skipped, or None.
        passes: How many times it is run. A sweep runs each spelling of an answer.
        key: Of its pixels and text.
        photo: Equal for samples that show the same photos.
        photo_samples: How many samples of the run and group show them, if that was known.
        answers: Its forced answer, in each spelling.
        previews: Small copies of its photos, for the first few samples.
    """

    name: str
    id: str
    digest: str
    fault: str | None = None
    passes: int = 0
    key: int = 0
    photo: str = ""
    photo_samples: int | None = None
    visual_tokens: int = 0
    answers: list[str] = field(default_factory=list)
    previews: list[Any] | None = None


@dataclass
class Part:
    """The samples from number `start` on.

    Attributes:
        exported: Whether the states have had their last step, after which they can't be merged.
        dtype: The model's, which a server may change between jobs.
        prompt: The one that all its samples had.
        first_sample: The first one's text, as the model read it.
        begun: For a sweep that stopped within the next sample, that sample's digest and its effects so far.
    """

    start: int
    seen: list[Seen] = field(default_factory=list)
    states: States = field(default_factory=dict)
    exported: bool = False
    dtype: str = ""
    prompt: Any = None
    first_sample: str | None = None
    begun: tuple[str, list[Tensor]] | None = None

    @property
    def numbers(self) -> range:
        return range(self.start, self.start + len(self.seen))

    @property
    def samples(self) -> list[Seen]:
        """Those that weren't skipped."""
        return [one for one in self.seen if one.fault is None]

    def save(self, checkpoints: Checkpoints) -> None:
        tensors: list[Tensor] = []
        details = {**vars(self), "seen": [vars(one) for one in self.seen]}
        details |= {"states": flatten(self.states, tensors), "begun": flatten(self.begun, tensors)}
        details["tensors"] = [(str(x.dtype), x.shape) for x in tensors]
        # One tensor for each dtype, since a state may have several for every sample.
        kinds = {x.dtype for x in tensors}
        joined = {str(kind): torch.cat([x.flatten() for x in tensors if x.dtype == kind]) for kind in kinds}
        checkpoints.save(str(self.start), [str(number) for number in self.numbers], joined, details)


def load_parts(checkpoints: Checkpoints) -> list[Part]:
    """In the order of their samples."""
    parts = []
    for joined, details in checkpoints.parts():
        tensors = list(_split(joined, details.pop("tensors")))
        details |= {name: unflatten(details[name], tensors) for name in ("states", "begun")}
        parts.append(Part(**{**details, "seen": [Seen(**fields) for fields in details["seen"]]}))
    return sorted(parts, key=lambda part: part.start)


def join_parts(parts: list[Part], plan: Plan) -> Part:
    """What one pass over all their samples would give."""
    parts = sorted(parts, key=lambda part: part.start)
    filled = [part for part in parts if part.samples] or [Part(0)]
    states = filled[0].states
    if len(filled) > 1:
        states = {}
        for part in filled:  # on the CPU, where the checkpoints' tensors are
            tensors: list[Tensor] = []
            states = plan.merge(states, unflatten(flatten(part.states, tensors), tensors))
    prompt = filled[0].prompt if len({to_json(part.prompt) for part in filled}) == 1 else OWN_PROMPTS
    return replace(filled[0], seen=[one for part in parts for one in part.seen], states=states, prompt=prompt)


def _split(joined: dict[str, Tensor], layout: list[tuple[str, list[int]]]) -> Iterator[Tensor]:
    taken = dict.fromkeys(joined, 0)
    for kind, shape in layout:
        start = taken[kind]
        taken[kind] += math.prod(shape)
        yield joined[kind][start : taken[kind]].view(shape).clone()
