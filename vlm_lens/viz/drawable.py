"""What the plots need of a result."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from vlm_lens.data.previews import Preview
from vlm_lens.errors import InputError


class Drawable(Protocol):
    """A `vl.Result`, which is documented there. It draws and saves itself, so code that does that can't import it."""

    kind: str
    name: str
    main: str
    dataset: xr.Dataset
    meta: dict[str, Any]
    notes: list[str]
    photos: dict[str, list[Preview]]

    @property
    def data(self) -> xr.DataArray: ...

    def __getitem__(self, name: str) -> xr.DataArray: ...

    def to_pandas(self, name: str | None = None) -> pd.DataFrame: ...

    def plot(self, **options: Any) -> Any: ...


def one_sample(data: xr.Dataset, sample: int | str) -> xr.Dataset:
    """By its number or its id."""
    names = np.atleast_1d(data["sample"]).tolist()
    if sample not in (*names, *range(len(names))):
        raise InputError(f"There is no sample {sample!r}. Give a number below {len(names)}, or an id.")
    place = names.index(sample) if isinstance(sample, str) else sample
    return data.isel(sample=place) if "sample" in data.dims else data
