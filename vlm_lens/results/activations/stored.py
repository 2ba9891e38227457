"""`vl.load_activations`, and the collection that it opens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.sites import listed
from vlm_lens.errors import FileFormatError, InputError, SiteError
from vlm_lens.results.activations.array import RowDataset, SiteArray
from vlm_lens.results.activations.catalogue import FILE, read_catalogue
from vlm_lens.results.activations.tables import ABOUT_SAMPLES, read_index, read_table
from vlm_lens.storage.atomic import PathLike, find_current
from vlm_lens.storage.outputs import is_unfinished


class Activations(Mapping[str, SiteArray]):
    """What `model.collect` stored, by site. Nothing is read from disk until it is asked for.

    `stored[site]` is array-like, `[row, d]`, and `stored.index(site)` says what each row is.

    Attributes:
        path: Its folder.
        meta: The provenance, as in a result. `meta["settings"]` has `tokens` for each site, and `pool`.
        notes: Caveats.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._catalogue = read_catalogue(self.path / FILE)
        self._arrays: dict[str, SiteArray] = {}
        self.meta: dict[str, Any] = self._catalogue.meta
        self.notes: list[str] = self._catalogue.notes

    @property
    def sites(self) -> list[str]:
        """In forward order."""
        return list(self._catalogue.sites)

    @property
    def samples(self) -> pd.DataFrame:
        """A line for each sample: `sample`, `photo`, `label`, `masks`, `files`, `sizes`, metadata and so on."""
        return self._samples.copy()

    def index(self, site: str | None = None) -> pd.DataFrame:
        """A line for each row of `stored[site]`: its sample, role, token, box and label.

        Args:
            site: It may be left out where only one was collected.
        """
        array = self._array(site)
        path = self._catalogue.index_path(self._catalogue.sites[array.site].table)
        return read_index(self.path / path, self._samples, len(array))

    def dataset(self, site: str | None = None, *, rows: Any = None) -> RowDataset:
        """A torch data set of a site's rows, in float32, for a `DataLoader`.

        Args:
            site: As for `index`.
            rows: Row numbers or a mask, such as `index["role"] == "image"`. By default all.
        """
        return RowDataset(self._array(site), rows)

    def batches(
        self,
        site: str | None = None,
        batch_size: int = 4096,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rows: Any = None,
    ) -> Iterator[Float[Tensor, "row d"]]:
        """One pass over a site's rows, as float32 tensors. It holds about 128 MB of them at a time.

        Args:
            site: As for `index`.
            batch_size: The rows in each batch but the last.
            shuffle: Whether the rows come in a uniformly random order, across all photos.
            seed: Of that order. Use another for each epoch.
            rows: As for `dataset`.
        """
        return self._array(site).batches(batch_size, shuffle=shuffle, seed=seed, rows=rows)

    def __getitem__(self, site: str) -> SiteArray:
        if site not in self:
            raise SiteError(f"{site!r} wasn't collected. {self.path.name} has {listed(self.sites)}.")
        if site not in self._arrays:
            self._arrays[site] = SiteArray(self.path, self._catalogue, site)
        return self._arrays[site]

    def __contains__(self, site: object) -> bool:
        return isinstance(site, str) and site in self._catalogue.sites

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalogue.sites)

    def __len__(self) -> int:
        return len(self._catalogue.sites)

    @cached_property
    def _samples(self) -> pd.DataFrame:
        return read_table(self.path / self._catalogue.samples_path, ABOUT_SAMPLES)

    def _array(self, site: str | None) -> SiteArray:
        if site is None and len(self) > 1:
            raise SiteError(f"Say which site: {self.path.name} has {listed(self.sites)}.")
        return self[self.sites[0] if site is None else site]

    def _ipython_key_completions_(self) -> list[str]:
        return self.sites

    def __repr__(self) -> str:
        alike: dict[str, list[str]] = {}
        for site, array in self.items():
            alike.setdefault(f"{list(array.shape)} {self._catalogue.sites[site].dtype}", []).append(site)
        size = sum(array.nbytes for array in self.values()) / 1e6
        lines = "".join(f"\n  {listed(sites)}: {shape}" for shape, sites in alike.items())
        return f"Activations({self.meta.get('samples')} sample(s), {size:,.1f} MB{lines}\n)"


def load_activations(path: PathLike) -> Activations:
    """Opens the activations that `model.collect` stored, without reading them.

    Args:
        path: The folder that was given as `out`, or a local concept study's folder or store.

    Raises:
        FileFormatError: If there is no finished collection there, or it is damaged or of a later format.

    Example:
        ```python
        stored = vl.load_activations("acts/")
        index = stored.index("blocks.8.hook_resid_post")
        patches = stored["blocks.8.hook_resid_post"][index["role"] == "image"]
        ```
    """
    folder = Path(path).expanduser()
    if folder.name == FILE:
        folder = folder.parent
    if not find_current(folder / FILE).exists() and is_unfinished(folder / FILE):
        raise FileFormatError(
            f"The collection in {folder} is unfinished. Repeat the call that began it, which keeps what is done."
        )
    return Activations(folder if find_current(folder / FILE).exists() else _store_within(folder))


def _store_within(folder: Path) -> Path:
    """A concept study's store has a subfolder for each model and prompt."""
    found = sorted(
        file.parent
        for parent in (folder, folder / "store")
        for file in parent.glob(f"{'[0-9a-f]' * 20}/{FILE}")
    )
    if len(found) > 1:
        raise InputError(
            f"{folder} has the activations of several models or prompts. Choose one: {', '.join(map(str, found))}."
        )
    return found[0] if found else folder
