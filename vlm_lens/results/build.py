"""From reducers' states to labelled arrays."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
import xarray as xr

from vlm_lens.errors import InputError, caller_level
from vlm_lens.results.ragged import RAGGED, from_blocks
from vlm_lens.results.result import Result
from vlm_lens.stats.moments import mean_and_error, pad_alike
from vlm_lens.stats.repeats import REPEATS, error_over_photos

SPLIT_PHOTOS = (
    "The standard errors are NaN: some photo's samples lie too far apart in this stream to be counted together. "
    "Give the samples as a list, or sort them by photo."
)


def field_names(state: Any) -> list[str]:
    """Of a `Measuring` state, in the order in which they first came."""
    parts = [fields for _, fields in state] if isinstance(state, list) else [state]
    return list(dict.fromkeys(name for fields in parts for name in fields if name != REPEATS))


def measured(state: Any, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any]) -> xr.Dataset:
    """A `Measuring` state: means with FIELD_sem and FIELD_count, or values along a "sample" axis.

    Axes without `coords` are numbered, and those that `dims` doesn't name are called FIELD_0 and so on.
    """
    arrays: dict[str, Any] = {}
    for name, axes in dims.items():
        if isinstance(state, list) and any(isinstance(fields.get(name), list) for _, fields in state):
            texts = _text_array(name, [fields.get(name, []) for _, fields in state])
            arrays[name] = (("sample", *_axes(name, axes, texts.ndim - 1)), texts)
        elif is_ragged(state, [name]):
            blocks = _site_blocks([fields.get(name) for _, fields in state])
            arrays[name] = (("sample", *_axes(name, axes, blocks[0].ndim)), from_blocks(blocks))
        elif isinstance(state, list):
            absent = torch.empty((0,) * len(axes))  # some fields exist only for some samples
            values = [fields.get(name, absent) for _, fields in state]
            stacked = torch.stack(pad_alike(values, torch.nan if values[0].is_floating_point() else -1))
            arrays[name] = (("sample", *_axes(name, axes, stacked.ndim - 1)), stacked.numpy())
        elif name != REPEATS:
            for suffix, value in zip(("", "_sem", "_count"), _summary(state, name), strict=True):
                arrays[name + suffix] = (_axes(name, axes, value.ndim), value.numpy())
    if isinstance(state, list):
        coords = {"sample": [name for name, _ in state], **coords}
    dataset = xr.Dataset(arrays, {dim: _labels(labels) for dim, labels in coords.items()})
    return dataset.assign_coords({dim: np.arange(n) for dim, n in dataset.sizes.items() if dim not in coords})


def is_ragged(state: Any, names: Iterable[str]) -> bool:
    """Whether any of these fields was kept for each sample at sites that differ in shape."""
    return isinstance(state, list) and any(
        isinstance(fields.get(name), tuple) for name in names for _, fields in state
    )


def _site_blocks(samples: list[Any]) -> list[np.ndarray]:
    """For each site, `[sample, ...]`, from each sample's values by site or None."""
    known = next(values for values in samples if values is not None)
    absent = [torch.empty((0,) * value.ndim) for value in known]
    by_site = zip(*(absent if values is None else values for values in samples), strict=True)
    return [torch.stack(pad_alike(list(values), torch.nan)).numpy() for values in by_site]


def _text_array(name: str, nested: Any) -> np.ndarray:
    """Nested lists of text, padded with None. A probe's empty list comes as an empty tensor."""
    found = dict(_texts_by_place(name, nested, ()))
    if len({len(place) for place in found}) > 1:
        raise InputError(
            f"The probe's {name!r} is text in one place and a list in another. Keep to one shape."
        )
    array = np.full(np.max([*found], 0) + 1, None, dtype=object)
    for place, text in found.items():
        array[place] = text
    return np.concatenate([array, np.full((len(nested) - len(array), *array.shape[1:]), None)])


def _texts_by_place(name: str, value: Any, place: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, list):
        for number, part in enumerate(value):
            yield from _texts_by_place(name, part, (*place, number))
    elif value.numel():
        raise InputError(
            f"The probe's {name!r} is text for some samples and numbers for others. Keep to one."
        )


def _summary(state: dict[str, Any], name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    mean, error, count = mean_and_error(state[name])
    if REPEATS not in state:
        return mean, error, count
    if state[REPEATS]["split"]:
        warnings.warn(SPLIT_PHOTOS, stacklevel=caller_level())
    return mean, error_over_photos(state[name], state[REPEATS], name), count


def _labels(labels: Any) -> np.ndarray:
    # As objects, since numpy's own text type drops trailing NUL characters.
    return np.array(labels, dtype=object if any(isinstance(label, str) for label in labels) else None)


def _axes(name: str, named: Sequence[str], count: int) -> tuple[str, ...]:
    return (*named[:count], *(f"{name}_{i}" for i in range(count - len(named))))


def from_state(state: Any, sites: list[str]) -> Result:
    """For a class probe that gives no `Result` of its own: its arrays, labelled by site where that is plain."""
    if isinstance(state, xr.DataArray):
        state = state.to_dataset(name=state.name or "value")
    if not isinstance(state, xr.Dataset):
        state = xr.Dataset(dict(_arrays("", state, sites)))
    if not state.data_vars:
        raise InputError("A probe's final state is empty. Its `update` must return what it has gathered.")
    return Result("values", state, str(next(iter(state.data_vars))))


def _arrays(name: str, value: Any, sites: list[str]) -> list[tuple[str, xr.DataArray]]:
    if isinstance(value, Mapping) and set(value) == set(sites):
        by_site = [dict(_arrays(name, value[site], [])) for site in sites]
        index = xr.DataArray(_labels(sites), dims="site")
        return [(key, xr.concat([part[key] for part in by_site], index, join="outer")) for key in by_site[0]]
    if isinstance(value, tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        return [
            pair for key, part in value.items() for pair in _arrays(f"{name}_{key}".lstrip("_"), part, sites)
        ]
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        value = torch.stack(pad_alike([part.cpu().double() for part in value], torch.nan))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    name = name or "value"
    array = np.asarray(value)
    return [(name, xr.DataArray(array, {f"{name}_{i}": np.arange(n) for i, n in enumerate(array.shape)}))]


def grouped(results: Mapping[str, Result], field: str) -> Result:
    """Per-sample results gain the group as a label on each sample, and the others gain an axis."""
    groups = sorted(results)
    parts = [results[group] for group in groups]
    if field in parts[0].dataset.variables:
        raise InputError(
            f"Can't group by {field!r}, as the result has an axis of that name. Rename the field."
        )
    fill: dict[Any, Any] = {
        name: 0 if str(name).endswith("_count") else -1
        for name, array in parts[0].dataset.data_vars.items()
        if array.dtype.kind == "i"
    }
    for name, labels in parts[0].dataset.coords.items():
        if labels.ndim > 1 and labels.dtype.kind in "iO":  # padded as within a group
            fill[name] = -1 if labels.dtype.kind == "i" else ""
    options: dict[str, Any] = {"join": "outer", "fill_value": fill, "data_vars": "all"}
    datasets = _in_first_seen_order([part.dataset for part in parts], fill)
    shared = _second_labels(datasets)
    datasets = [data.drop_vars(list(shared)) for data in datasets]
    if "sample" in parts[0].dataset.dims:
        labelled = [
            data.assign_coords({field: ("sample", _labels([group] * data.sizes["sample"]))})
            for group, data in zip(groups, datasets, strict=True)
        ]
        dataset = xr.concat(labelled, "sample", **options)
    else:
        dataset = xr.concat(datasets, xr.DataArray(_labels(groups), dims=field), **options)
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    photos = {name: photo for part in parts for name, photo in part.photos.items()}
    meta = next((part for part in parts if part.meta.get(RAGGED)), parts[0]).meta
    return replace(parts[0], dataset=dataset.assign_coords(shared), notes=notes, photos=photos, meta=meta)


def _second_labels(datasets: list[xr.Dataset]) -> dict[Any, xr.DataArray]:
    """Coordinates that label a numeric axis again, as Fourier's `cutoff` does, over all the groups' entries."""
    first = datasets[0]
    shared = {}
    for name, labels in first.coords.items():
        if name not in first.dims and labels.ndim == 1 and first[labels.dims[0]].dtype.kind == "f":
            parts = [data[name].reset_coords(drop=True) for data in datasets]
            shared[name] = reduce(xr.DataArray.combine_first, parts)
    return shared


def _in_first_seen_order(datasets: list[xr.Dataset], fill: dict[Any, Any]) -> list[xr.Dataset]:
    """An outer join would sort text labels, and put blocks.10 before blocks.2."""
    dims = [
        dim for dim, index in datasets[0].indexes.items() if dim != "sample" and index.dtype.kind not in "iuf"
    ]
    labels = {
        dim: _labels(list(dict.fromkeys(x for data in datasets for x in data.indexes[dim]))) for dim in dims
    }
    return [data.reindex(labels, fill_value=fill) for data in datasets]
