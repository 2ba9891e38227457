"""Means of values that were kept for each sample, with standard errors that count a photo once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

PHOTO = "photo"  # the coordinate along "sample" that is equal for equal photos, and "" for text alone


class Average(NamedTuple):
    mean: xr.DataArray
    error: xr.DataArray
    samples: xr.DataArray
    photos: xr.DataArray


def with_photos(data: xr.Dataset, photos: Mapping[str, str]) -> xr.Dataset:
    """Says which photo each sample shows, given that by sample id. Other data is returned as it is."""
    if "sample" not in data.indexes or PHOTO in data.variables or PHOTO in data.dims:
        return data
    names = data["sample"].to_numpy().tolist()
    if not all(name in photos for name in names):  # a class probe's own labels
        return data
    return data.assign_coords({PHOTO: ("sample", np.array([photos[name] for name in names], dtype=object))})


def average(values: xr.DataArray) -> Average:
    """Over "sample", leaving out NaN. The error is the cluster-robust one of `vlm_lens.stats.repeats`."""
    samples = values.count("sample")
    mean = values.sum("sample") / samples.where(samples > 0)
    squares = (_sum_by_photo((values - mean).fillna(0)) ** 2).sum(PHOTO)
    photos = (_sum_by_photo(values.notnull()) > 0).sum(PHOTO)
    error = (squares / (photos * (photos - 1)).where(photos > 1)) ** 0.5 * (photos / samples)
    return Average(mean, error.assign_coords(mean.coords), samples, photos)


def _sum_by_photo(values: xr.DataArray) -> xr.DataArray:
    values = values.transpose("sample", ...)
    known = PHOTO in values.coords and values[PHOTO].dims == ("sample",)
    photos = values[PHOTO].to_numpy() if known else [""] * len(values)
    # A sample of text alone stands for itself.
    numbers, distinct = pd.factorize(pd.Series([photo or place for place, photo in enumerate(photos)]))
    sums = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(sums, numbers, values.to_numpy())
    return xr.DataArray(sums, dims=(PHOTO, *values.dims[1:]))
