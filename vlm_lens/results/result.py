"""One probe's result: labelled arrays that draw themselves, convert to pandas and save."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import xarray as xr

from vlm_lens.data.previews import Preview
from vlm_lens.errors import InputError
from vlm_lens.results import store, views
from vlm_lens.results.ragged import RAGGED, trimmed
from vlm_lens.storage.atomic import PathLike
from vlm_lens.viz.averages import average
from vlm_lens.viz.html import result_html
from vlm_lens.viz.layers import LAYERS, sites_in


@dataclass(repr=False, eq=False)
class Result:
    """`data` is the main array, with `sem` and `count` beside a mean. `result["name"]` gives the others.

    `kind` chooses the plot, `meta` is the provenance, and `notes` are caveats that go wherever the result does.
    """

    kind: str
    dataset: xr.Dataset
    main: str
    notes: list[str] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    photos: dict[str, list[Preview]] = field(default_factory=dict)
    name: str = ""

    @property
    def data(self) -> xr.DataArray:
        return self.dataset[self.main]

    @property
    def sem(self) -> xr.DataArray:
        """The standard error of the mean over samples, which counts a photo once however many samples show it.

        Where each sample was kept, it is that of `data.mean("sample")`.
        """
        if "sample" in self.data.dims:
            return average(self.data).error
        return self[f"{self.main}_sem"]

    @property
    def count(self) -> xr.DataArray:
        """How many samples each mean rests on."""
        if "sample" in self.data.dims:
            return self.data.count("sample")
        return self[f"{self.main}_count"]

    def __getitem__(self, name: str) -> xr.DataArray:
        if name not in self.dataset.variables:
            raise InputError(
                f"This result has no {name!r}. It has {', '.join(self._ipython_key_completions_())}."
            )
        return self.dataset[name]

    def sel(self, **labels: Any) -> Result:
        """A part, by label: `result.sel(task="ocr").plot()`. `layer` takes a number, a list or a slice of them."""
        part = self._select(dict(labels))
        if self.meta.get(RAGGED) and labels.keys() & {"site", "layer"}:
            part.dataset = trimmed(part.dataset, labels)
        return part

    def _select(self, labels: dict[str, Any]) -> Result:
        for axis, name in LAYERS.items():
            if (
                name in labels
                and axis in self.dataset.dims
                and name not in (*self.dataset.dims, self.meta.get("groupby"))
            ):
                sites = sites_in(self[axis], labels.pop(name))
                return replace(self, dataset=self.dataset.sel({axis: sites}))._select(labels)
        if (field := self.meta.get("groupby")) in labels:  # groups are named by text, whatever their type was
            wanted = labels.pop(field)
            wanted = [str(one) for one in wanted] if isinstance(wanted, list) else str(wanted)
            if "sample" in self.dataset[field].dims:
                part = self.dataset.isel(sample=self.dataset[field].isin(wanted))
                return replace(self, dataset=part.sel(labels))
            labels[field] = wanted
        return replace(self, dataset=self.dataset.sel(labels))

    def to_pandas(self, name: str | None = None) -> pd.DataFrame:
        """A tidy table, one row an entry, of one array (by default the main one) and all that share its axes."""
        array = self[name or self.main]
        alike = self.dataset[
            [key for key, other in self.dataset.data_vars.items() if other.dims == array.dims]
        ]
        if not array.dims:
            return pd.DataFrame([{key: value.item() for key, value in alike.data_vars.items()}])
        table = alike.to_dataframe(dim_order=array.dims).reset_index()
        # Samples differ in length, and the entries that only pad the shorter ones mean nothing.
        return table[table[array.name].notna()].reset_index(drop=True) if "sample" in array.dims else table

    def plot(self, **options: Any) -> Any:
        """A matplotlib figure, which Jupyter shows.

        Args:
            **options: Every plot takes `ax` (matplotlib axes to draw on, one or a list), `cmap`, `title` and
                `figsize` (in inches). Plots of curves also take `label`, which names this run on axes that it shares
                with others; `together`, which puts groups on the same axes; and `show`, the panels to draw.

        Raises:
            InputError: This plot has no such option, or more panels than `ax` has axes. It lists what it has.

        Example:
            figure, ax = matplotlib.pyplot.subplots()
            before.plot(ax=ax, label="before")
            after.plot(ax=ax, label="after")
        """
        from vlm_lens.viz.plots import plot  # matplotlib takes a while to import

        return plot(self, **options)

    def save(self, path: PathLike, overwrite: bool = False, **options: Any) -> None:
        """As `Results.save`, for this result alone; `vl.load_results` gives it back as a `Result`.

        `save("cka.pdf")` saves its figure instead, drawn with any `options` of `plot`, and `dpi`.
        """
        if views.names_view(path, options):
            views.save_view({self.name or self.kind: self}, path, overwrite, options)
        else:
            store.save({self.name or self.kind: self}, path, overwrite, single=True)

    def _repr_html_(self) -> str:
        return result_html(self)

    def _ipython_key_completions_(self) -> list[str]:
        return [str(name) for name in self.dataset.data_vars]

    def __repr__(self) -> str:
        axes = ", ".join(f"{dim}: {size}" for dim, size in self.data.sizes.items())
        samples = f" from {self.meta['samples']} sample(s)" if "samples" in self.meta else ""
        return f"Result({self.name or self.kind!r}: {self.main} [{axes}]{samples})"
