"""Batches made ready to be sent. A photo goes as its file where that is smaller, and once a job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch, Prepared
from vlm_lens.engine.plain import size_of
from vlm_lens.remote.on_server.pixels import (
    FromFiles,
    FromValues,
    OtherPixelsError,
    PackedBatch,
    PhotoFile,
    Recipe,
    digest_of,
    joined,
)
from vlm_lens.remote.photo_files import file_of, find_recipe
from vlm_lens.remote.shipping import compressed_size, pack

Pixels = dict[str, Tensor]
FEWEST_BYTES = 0.25  # that a photo's pixel value takes when packed, as a rule


class Parcel:
    """A packed batch and its bytes on the wire: its `own`, and those of each thing that others may share."""

    def __init__(self, packed: PackedBatch, own: int, shared: dict[object, int]) -> None:
        self.packed = packed
        self.own = own
        self.shared = shared
        self.samples = len(packed.samples)
        self.from_files = [one for one in packed.pixels if isinstance(one, FromFiles)]


def bytes_of(parcels: Iterable[Parcel]) -> int:
    """In one job."""
    return sum(added_bytes(parcels))


def added_bytes(parcels: Iterable[Parcel]) -> Iterator[int]:
    """What each adds to a job that holds those before it."""
    sent: set[object] = set()
    for parcel in parcels:
        yield parcel.own + sum(size for part, size in parcel.shared.items() if part not in sent)
        sent.update(parcel.shared)


class Packer:
    """Packs the batches of one run. Equal things become one object, which a pickle holds once.

    Attributes:
        sends_files: Says whether photos may go as their files, which a server may refuse at any time.
    """

    def __init__(self, adapter: Adapter, sends_files: Callable[[], bool] = lambda: True) -> None:
        self.adapter = adapter
        self.sends_files = sends_files
        self._recipes: list[Recipe | None] = []  # the one, once it has been looked for
        # Weak, so that a photo is let go of with its last parcel.
        self._pixels = WeakValueDictionary[str, FromFiles | FromValues]()
        self._files = WeakValueDictionary[tuple[bytes, tuple[int, int]], PhotoFile]()
        self._sizes = WeakKeyDictionary[FromValues, int]()

    def pack(self, batch: Batch, changes: dict[str, Any] | None = None) -> Parcel:
        """`changes` are inputs beside or in place of the batch's."""
        inputs = {**batch.inputs, **(changes or {})}
        shown = [(item, pixels) for item in batch.prepared if (pixels := _pixels_of(item))]
        together = joined([pixels for _, pixels in shown])
        if not all(_is_same(x, inputs.get(name)) for name, x in together.items()):
            shown = []  # the user has changed the batch's pixels
            together = {}
        others = {name: pack(x) for name, x in inputs.items() if name not in together}
        packed = PackedBatch(others, [self._pack_pixels(*pair) for pair in shown], batch.samples)
        return self._parcel(packed, _wire_bytes(others, batch.samples))

    def usable(self, parcel: Parcel) -> Parcel:
        """Itself, or with values in place of its files if those have been refused since it was packed."""
        if self.sends_files() or not parcel.from_files:
            return parcel
        old = parcel.packed
        pixels = [self._values_for(one) if isinstance(one, FromFiles) else one for one in old.pixels]
        return self._parcel(PackedBatch(old.inputs, pixels, old.samples), parcel.own)

    def _parcel(self, packed: PackedBatch, own: int) -> Parcel:
        shared: dict[object, int] = {}
        for one in packed.pixels:
            if isinstance(one, FromFiles):
                shared |= {file: len(file.data) for file in one.files}
            else:
                shared[one] = self._sizes[one]
        return Parcel(packed, own, shared)

    def _pack_pixels(self, item: Prepared, pixels: Pixels) -> FromFiles | FromValues:
        digest = digest_of(pixels)
        known = self._pixels.get(digest)
        if known is None or (isinstance(known, FromFiles) and not self.sends_files()):
            known = self._pixels[digest] = self._smaller(item, pixels, digest)
        return known

    def _smaller(self, item: Prepared, pixels: Pixels, digest: str) -> FromFiles | FromValues:
        files = self._as_files(item, pixels, digest) if self.sends_files() and not item.videos else None
        if files is None:
            return self._as_values(pixels)
        size = sum(len(file.data) for file in files.files)
        if size <= FEWEST_BYTES * max(x.numel() for x in pixels.values()):
            return files
        values = self._as_values(pixels)
        return files if size <= self._sizes[values] else values

    def _as_files(self, item: Prepared, pixels: Pixels, digest: str) -> FromFiles | None:
        """Only if what a server would do gives the same pixels here, so a server's difference is its own."""
        found = [file for photo in item.photos if (file := file_of(photo))]
        if not found or len(found) < len(item.photos):
            return None
        self._recipes = self._recipes or [find_recipe(self.adapter, item)]
        if (recipe := self._recipes[0]) is None:
            return None
        files = [self._files.setdefault((file.data, file.turn), file) for file in found]
        packed = FromFiles(files, recipe, {name: (x.shape, x.dtype) for name, x in pixels.items()}, digest)
        try:
            packed.unpack()
        except OtherPixelsError:
            return None
        return packed

    def _as_values(self, pixels: Pixels) -> FromValues:
        values = FromValues({name: pack(x) for name, x in pixels.items()})
        self._sizes[values] = _wire_bytes(values.packed)
        return values

    def _values_for(self, files: FromFiles) -> FromValues:
        known = self._pixels.get(files.digest)
        if not isinstance(known, FromValues):
            known = self._pixels[files.digest] = self._as_values(files.unpack())
        return known


def _pixels_of(item: Prepared) -> Pixels:
    return {name: x for name, x in item.inputs.items() if name.startswith("pixel_") and isinstance(x, Tensor)}


def _is_same(ours: Tensor, given: Any) -> bool:
    if not isinstance(given, Tensor) or given.dtype != ours.dtype:
        return False
    return given is ours or torch.equal(ours.cpu(), given.cpu())


def _wire_bytes(inputs: dict[str, Any], samples: Any = None) -> int:
    # Both ends hold a job uncompressed, so even blank photos must count for something.
    return max(compressed_size((inputs, samples)), size_of(inputs) // 3)


class Waiting:
    """The batches that no job holds, in order, and prepared only as far ahead as is asked."""

    def __init__(self, packer: Packer, batches: Iterable[Batch] = ()) -> None:
        self.packer = packer
        self._parcels: list[Parcel] = []
        self._rest = map(packer.pack, batches)

    def __bool__(self) -> bool:
        return self._has(0)

    def take(self, size: float, count: float) -> list[Parcel]:
        """As many as fit both limits, and at least one."""
        taken = 0
        for added in added_bytes(self._in_order(count)):
            size -= added
            if taken and size < 0:
                break
            taken += 1
        parcels = self._parcels[:taken]
        del self._parcels[:taken]
        return parcels

    def put_back(self, parcels: list[Parcel]) -> None:
        self._parcels[:0] = parcels

    def _in_order(self, count: float) -> Iterator[Parcel]:
        place = 0
        while place < count and self._has(place):
            self._parcels[place] = self.packer.usable(self._parcels[place])
            yield self._parcels[place]
            place += 1

    def _has(self, place: int) -> bool:
        if place == len(self._parcels) and (parcel := next(self._rest, None)):
            self._parcels.append(parcel)
        return place < len(self._parcels)
