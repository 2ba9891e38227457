"""A linear probe's examples at each site, from a run's state or from collected activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from vlm_lens.adapters.tokens import ROLES, role_mask
from vlm_lens.errors import InputError
from vlm_lens.probes.on_server.linear_probe import OTHER, WHICH_MASK, class_name
from vlm_lens.results.activations.array import SiteArray
from vlm_lens.results.activations.stored import Activations

BATCH = 4096  # rows that are added to their samples' means at once


class Examples(NamedTuple):
    """`table` has the `photo`, `sample` and `class` of each row that `read` gives. Only one site is held at a time."""

    table: pd.DataFrame
    read: Callable[[], Float[Tensor, "row d"]]


def examples_of_run(
    state: list[dict[str, Any]], sites: Sequence[str], label: str | None
) -> dict[str, Examples]:
    ids = [entry["id"] for entry in state]
    lacking = [entry["id"] for entry in state if not entry["is_field"]]
    if 0 < len(lacking) < len(state):
        raise InputError(
            f"{lacking[0]} has no {label or 'label'!r} in its metadata or labels, as other samples do. Give None for "
            "a sample without a class."
        )
    photos = photo_groups(ids, [entry["pixel_hashes"] for entry in state])
    lines = [
        (photo, entry["id"], name)
        for photo, entry in zip(photos, state, strict=True)
        for name in entry["classes"]
    ]
    table = pd.DataFrame(lines, columns=["photo", "sample", "class"])

    def read(site: str) -> Float[Tensor, "row d"]:
        return torch.cat([entry["record"][site].float() for entry in state])

    return {site: Examples(table, partial(read, site)) for site in sites}


def photo_groups(ids: Sequence[str], pixel_hashes: Sequence[Sequence[str]]) -> list[str]:
    """A name for each sample, shared by all that have a photo in common, also by way of other samples."""
    shown = [[*hashes] or [f"text {name}"] for name, hashes in zip(ids, pixel_hashes, strict=True)]
    linked = DisjointSet(photo for photos in shown for photo in photos)
    for first, *others in shown:
        for other in others:
            linked.merge(first, other)
    least = {photo: name for subset in linked.subsets() for name in [min(subset)] for photo in subset}
    return [least[photos[0]] for photos in shown]


def stored_tokens(stored: Activations, site: str, tokens: tuple[str, ...] | None) -> tuple[str, ...]:
    """The kinds to read: by default the image's where those can be told apart, and otherwise all that are there."""
    collected = tuple(stored.meta["settings"]["tokens"][site])
    is_pooled = stored.meta["settings"]["pool"] == "mean"
    has = {ROLES[role] for role in _roles(collected)}
    if tokens is None:
        return ("image",) if "image" in has and not is_pooled else collected
    if tokens != collected and (
        is_pooled or "last" in tokens or not {ROLES[n] for n in _roles(tokens)} <= has
    ):
        raise InputError(
            f"{site} was collected with tokens={collected}{', pooled' * is_pooled}, from which {tokens} can't be "
            "told. Collect those tokens, or leave out tokens=."
        )
    return tokens


def examples_of_patches(
    stored: Activations, site: str, label: str | None, patches: int, seed: int
) -> Examples:
    if stored.meta["settings"]["pool"] == "mean":
        raise InputError("These activations were pooled over each sample, so they have no patches.")
    index = stored.index(site).query("role == 'image'")
    samples = _samples(stored, label)
    table = samples.loc[index["sample"].astype(object)].reset_index().set_index(index.index)
    if not _is_field(stored.samples, label):
        of_patches = index["label"].astype(object).where(index["cover"].notna(), None)
        named = of_patches.where(of_patches == label, OTHER).where(index["x0"].notna())
        table["class"] = of_patches if label is None else named
    table = table.dropna().sample(frac=1, random_state=seed).groupby("sample").head(patches).sort_index()
    return Examples(table.reset_index(drop=True), lambda: stored[site].tensor(table.index).flatten(1).float())


def examples_of_photos(
    stored: Activations, site: str, label: str | None, tokens: tuple[str, ...]
) -> Examples:
    if label is None and not _is_field(stored.samples, None):
        raise InputError(f"These samples have no one label. {WHICH_MASK}")
    index = stored.index(site)
    if tokens != tuple(stored.meta["settings"]["tokens"][site]):
        index = index[index["role"].isin([ROLES[role] for role in _roles(tokens)])]
    samples = _samples(stored, label).dropna()
    samples = samples[samples.index.isin(index["sample"])]
    owners = samples.index.get_indexer(index["sample"].astype(object))
    rows = index.index[owners >= 0].to_numpy()
    return Examples(samples.reset_index(), partial(_means, stored[site], rows, owners[owners >= 0]))


def _samples(stored: Activations, label: str | None) -> pd.DataFrame:
    """By sample, its photo and its own class: a field's value, or whether it has the named mask."""
    samples = stored.samples
    if _is_field(samples, label):
        classes = [None if pd.isna(x) is True else class_name(x) for x in samples[_column(samples, label)]]
    else:
        classes = [label if label in [*masks] else OTHER for masks in samples["masks"]]
        if label is not None and label not in classes:
            raise InputError(
                f"No sample has a field or a mask {label!r}. The fields are {[*samples.columns]}."
            )
    photos = photo_groups(samples["sample"], samples["pixel_hashes"])
    return pd.DataFrame({"sample": samples["sample"], "photo": photos, "class": classes}).set_index("sample")


def _column(samples: pd.DataFrame, label: str | None) -> str:
    """A field whose name the tables use for something else is stored under another."""
    return f"metadata_{label}" if f"metadata_{label}" in samples else label or "label"


def _is_field(samples: pd.DataFrame, label: str | None) -> bool:
    return _column(samples, label) in samples and bool(samples[_column(samples, label)].notna().any())


def _roles(tokens: Sequence[str]) -> list[int]:
    kinds = [kind for kind in tokens if kind != "last"]
    return role_mask(torch.arange(len(ROLES)), kinds).nonzero()[:, 0].tolist()


def _means(array: SiteArray, rows: np.ndarray, owners: np.ndarray) -> Float[Tensor, "sample d"]:
    """Of each sample's rows, but for those in which no patch falls."""
    total = torch.zeros(owners.max() + 1, int(np.prod(array.shape[1:])))
    count = torch.zeros(len(total), 1)
    batches = array.batches(BATCH, shuffle=False, rows=rows)
    for x, owner in zip(batches, torch.from_numpy(owners).split(BATCH), strict=True):
        total.index_add_(0, owner, x.flatten(1).nan_to_num())
        count.index_add_(0, owner, (~x.flatten(1)[:, :1].isnan()).float())
    return total / count
