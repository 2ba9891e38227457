"""A batch as it travels, and how the server makes its pixels: from photos' files, or from packed values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.tokens import Tokens, pad_and_join
from vlm_lens.engine.plain import unpack
from vlm_lens.errors import RemoteError


def import_late(name: str) -> Any:
    """A module that a server may lack or forbid. A job that named it at the top would be refused whole."""
    return __import__(name, fromlist=["__name__"])


class OtherPixelsError(RemoteError):
    """The server can't make the client's pixels from a photo's file."""


class PhotoFile:
    """A JPEG or PNG. `turn` says whether to mirror it, and how many quarter turns anticlockwise then follow."""

    def __init__(self, data: bytes, turn: tuple[int, int]) -> None:
        self.data = data
        self.turn = turn

    def decode(self) -> Any:
        pillow = import_late("PIL.Image")
        photo = pillow.open(import_late("io").BytesIO(self.data)).convert("RGB")
        mirror, quarters = self.turn
        if mirror:
            photo = photo.transpose(pillow.Transpose.FLIP_LEFT_RIGHT)
        return photo.rotate(90 * quarters, expand=True)


class Recipe:
    """The client's call of its image processor.

    module, name  the processor's class, which is built with `settings` and called with `options`
    nested        whether it takes a list for each sample, and not one list of photos
    """

    def __init__(
        self, module: str, name: str, settings: dict[str, Any], options: dict[str, Any], nested: bool
    ) -> None:
        self.module = module
        self.name = name
        self.settings = settings
        self.options = options
        self.nested = nested

    def follow(self, photos: list[Any]) -> Any:
        processor = getattr(import_late(self.module), self.name)(**self.settings)
        with torch.autocast("cpu", enabled=False):
            made = processor([photos] if self.nested else photos, **self.options)
        return {"pixel_values": made} if isinstance(made, Tensor) else made


class FromFiles:
    """One sample's pixel inputs, as its files. `forms` has each input's shape and dtype."""

    def __init__(self, files: list[PhotoFile], recipe: Recipe, forms: dict[str, Any], digest: str) -> None:
        self.files = files
        self.recipe = recipe
        self.forms = forms
        self.digest = digest

    def unpack(self) -> dict[str, Tensor]:
        try:
            made = self.recipe.follow([file.decode() for file in self.files])
            pixels = {name: made[name].reshape(shape).to(kind) for name, (shape, kind) in self.forms.items()}
            digest = digest_of(pixels)
        except Exception as error:
            raise OtherPixelsError(f"can't preprocess photos ({type(error).__name__}: {error})") from None
        if digest != self.digest:
            versions = f"Pillow {import_late('PIL').__version__}, torch {torch.__version__}"
            raise OtherPixelsError(
                f"makes other pixels of a photo than this machine does (it has {versions})"
            )
        return pixels


class FromValues:
    """One sample's pixel inputs, each as `shipping.pack` gave it."""

    def __init__(self, packed: dict[str, Any]) -> None:
        self.packed = packed

    def unpack(self) -> dict[str, Tensor]:
        return {name: unpack(x) for name, x in self.packed.items()}


class PackedBatch:
    """`pixels` has an entry for each sample with a picture. Samples that show the same share one."""

    def __init__(
        self, inputs: dict[str, Any], pixels: Sequence[FromFiles | FromValues], samples: list[Tokens]
    ) -> None:
        self.inputs = inputs
        self.pixels = pixels
        self.samples = samples

    def unpack(self) -> dict[str, Any]:
        """What the model takes."""
        made = {one: one.unpack() for one in dict.fromkeys(self.pixels)}
        pixels = joined([made[one] for one in self.pixels])
        return {**{name: unpack(x) for name, x in self.inputs.items()}, **pixels}


def joined(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for one in samples for name in one)
    return {name: pad_and_join([one[name] for one in samples if name in one]) for name in names}


def digest_of(pixels: dict[str, Tensor]) -> str:
    """Changes with any bit of any input."""
    digest = import_late("hashlib").sha256()
    for name, x in sorted(pixels.items()):
        digest.update(f"{name} {list(x.shape)} {x.dtype}".encode())
        digest.update(x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return str(digest.hexdigest())
