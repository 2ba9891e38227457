"""What the plots need of a result."""

from __future__ import annotations

from typing import Any, Protocol

import pandas as pd
import xarray as xr

from vlm_lens.data.previews import Preview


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
