"""How large a study's photos and labels are on their way to a server, judged from a few of them."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from vlm_lens.concepts.presets import Preset
from vlm_lens.concepts.search.layout import make_layout, token_places
from vlm_lens.concepts.settings import Settings
from vlm_lens.data.examples import example_photos
from vlm_lens.data.labelled import LabelledData, LabelledPhoto
from vlm_lens.data.samples import Sample
from vlm_lens.errors import InputError
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.model.remote_runner import RemoteRunner
from vlm_lens.remote.estimate import MEASURED, Photos

WEIGHED = 200  # files, among which typical ones are chosen
COCO_PRESENT = 7
COCO_PIXELS = 640 * 480


class Sizes(NamedTuple):
    """What a study's cost depends on, of its data.

    Attributes:
        present: The mean number of concepts in a held-out photo.
        pixels: The most that a held-out photo has.
        unpooled: The spaces that have one token for each visual token, so that reading them takes no mean.
    """

    fit: Photos
    heldout: Photos
    concepts: int
    present: float
    pixels: int
    unpooled: set[str]

    @classmethod
    def measure(cls, model: HookedVLM, data: LabelledData, settings: Settings, ask: bool = False) -> Sizes:
        """`ask` may spend a small job, to learn whether the server can take photos as their files."""
        _require_some(len(data.fit), len(data.heldout), len(data.concepts))
        assert isinstance(model.runner, RemoteRunner)
        client = model.runner.client
        fitting, held = (
            _typical(model, some, len(data.concepts), settings) for some in (data.fit, data.heldout)
        )
        fit = Photos.measure(model.adapter, fitting, len(data.fit), client, ask)
        heldout = Photos.measure(model.adapter, held, len(data.heldout), client)
        present = mean(len(photo.concepts) for photo in _spread(data.heldout, WEIGHED))
        pixels = max(int(sample.labels["area"].sum()) for sample in held)
        return cls(fit, heldout, len(data.concepts), present, pixels, _unpooled(model, fitting[0]))

    @classmethod
    def of_preset(cls, model: HookedVLM, preset: Preset, settings: Settings) -> Sizes:
        """With no data at hand."""
        _require_some(preset.fit_photos, preset.heldout_photos, preset.concepts)
        example = Sample(example_photos()[0].images, settings.prompt)
        boxes, _ = token_places(model.adapter, example)
        fit = Photos(preset.fit_photos, preset.photo_bytes, len(boxes))
        heldout = fit._replace(number=preset.heldout_photos)
        return cls(fit, heldout, preset.concepts, COCO_PRESENT, COCO_PIXELS, _unpooled(model, example))


def _require_some(*numbers: int) -> None:
    if not all(numbers):
        raise InputError("The study needs at least one fitting photo and one held-out photo.")


def _unpooled(model: HookedVLM, sample: Sample) -> set[str]:
    patches = model.adapter.prepare(sample).tokens.patches
    return {"sequence", *(space for space in patches if len(patches[space]) == len(patches["visual"]))}


def _typical(
    model: HookedVLM, photos: Sequence[LabelledPhoto], concepts: int, settings: Settings
) -> list[Sample]:
    """Photos at even steps of file size, whose mean is far nearer to that of all than a random few's."""
    by_size = sorted(_spread(photos, WEIGHED), key=lambda photo: len(photo.file.read()))
    samples = []
    for photo in _spread(by_size, MEASURED):
        image = photo.image()
        places = token_places(model.adapter, Sample(image, settings.prompt))
        layout = make_layout(photo, *places, concepts, settings)
        samples.append(Sample(image, settings.prompt, id=photo.id, labels=layout))
    return samples


def _spread(photos: Sequence[LabelledPhoto], most: int) -> list[LabelledPhoto]:
    """The middle one of each of so many equal parts."""
    parts = min(most, len(photos))
    return [photos[(2 * part + 1) * len(photos) // (2 * parts)] for part in range(parts)]
