"""Values kept for each sample at sites that differ in shape. Each site's are held and saved at their own size.

xarray needs one shape, so such an array has the largest, and shows NaN beyond a site's own. That padding exists only
in the parts that are read.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.core import indexing

RAGGED = "ragged"  # the field of a result's `meta` that says that it has such arrays


class _BySite(xr.backends.BackendArray):
    """`[sample, site, ...]`, from a block `[sample, ...]` for each site."""

    def __init__(self, blocks: Sequence[NDArray[Any]], shape: tuple[int, ...]) -> None:
        self.blocks = blocks
        self.shape = shape
        self.dtype = np.result_type(*blocks)

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[int | slice, ...]) -> NDArray[Any]:
        samples, sites = (np.arange(size)[part] for size, part in zip(self.shape[:2], key, strict=False))
        found = np.full((samples.size, sites.size, *self.shape[2:]), np.nan, self.dtype)
        for place, site in enumerate(sites.ravel().tolist()):
            block = self.blocks[site][key[0]].reshape(samples.size, *self.blocks[site].shape[1:])
            own: Any = (slice(None), place, *map(slice, block.shape[1:]))
            found[own] = block
        return np.asarray(found.reshape(*samples.shape, *sites.shape, *self.shape[2:])[..., *key[2:]])


def from_blocks(blocks: Sequence[NDArray[Any]], shape: Sequence[int] | None = None) -> Any:
    """What xarray takes as an array `[sample, site, ...]`, by default of the least shape that holds the blocks."""
    samples, *rest = np.max([block.shape for block in blocks], 0).tolist()
    shape = (samples, len(blocks), *rest) if shape is None else tuple(shape)
    fits = all(size >= own for size, own in zip(shape[2:], rest, strict=True))
    if not fits or shape[1] != len(blocks) or any(len(block) != shape[0] for block in blocks):
        raise ValueError("blocks that don't fit their array")
    lazy: Any = indexing.LazilyIndexedArray(_BySite(blocks, shape))
    return indexing.CopyOnWriteArray(lazy)


def may_be_ragged(array: xr.DataArray) -> bool:
    return (
        array.dims[:2] == ("sample", "site") and array.ndim > 2 and array.dtype.kind == "f" and array.size > 0
    )


def to_blocks(array: xr.DataArray) -> list[NDArray[Any]]:
    """Each site's values, less the NaN at their ends."""
    blocks = []
    for site in range(array.sizes["site"]):
        values = array.variable[:, site].to_numpy()
        blocks.append(values[:, *map(slice, _extent(values))].copy())
    return blocks


def trimmed(data: xr.Dataset, chosen: Collection[str]) -> xr.Dataset:
    """Some sites of a ragged result, without the padding that only the others needed. `chosen` axes stay whole."""
    ends: dict[Any, int] = {}
    for array in data.data_vars.values():
        own = [dim for dim in array.dims if dim not in ("sample", "site")]
        values = array.transpose(..., *own).to_numpy()
        values = values.reshape(-1, *(array.sizes[dim] for dim in own)) if values.size else values
        extent = (
            _extent(values) if values.dtype.kind == "f" and values.size else [array.sizes[dim] for dim in own]
        )
        ends |= {dim: max(end, ends.get(dim, 0)) for dim, end in zip(own, extent, strict=True)}
    return data.isel({dim: slice(end) for dim, end in ends.items() if dim not in chosen})


def _extent(values: NDArray[Any]) -> list[int]:
    """Along each axis but the first, where the last number ends."""
    known = ~np.isnan(values).all(0)
    others = [tuple(other for other in range(known.ndim) if other != axis) for axis in range(known.ndim)]
    return [int(np.flatnonzero(known.any(axes)).max(initial=-1)) + 1 for axes in others]
