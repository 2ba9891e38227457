"""Freely licensed photos that come inside scikit-image's wheel, so the demo downloads none."""

from __future__ import annotations

from importlib.resources import files

from vlm_lens.data.photos import load_photo
from vlm_lens.data.samples import Sample

CREDIT = (
    "Photos from scikit-image: the cat by Stefan van der Walt (CC0), the coffee by Rachel Michetti (CC0), "
    "the astronaut by NASA and the rocket by SpaceX (both public domain)."
)
FILES = {"cat": "chelsea.png", "astronaut": "astronaut.png", "coffee": "coffee.png", "rocket": "rocket.jpg"}


def example_photos() -> list[Sample]:
    """A cat, an astronaut, a cup of coffee and a rocket."""
    folder = files("skimage.data")
    return [Sample(load_photo((folder / file).read_bytes()), id=name) for name, file in FILES.items()]
