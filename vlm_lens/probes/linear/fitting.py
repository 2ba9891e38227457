"""Cross-validates a linear classifier at each site, with a control and intervals over photos."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float, Int
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm.auto import tqdm

from vlm_lens.data.text import first_few
from vlm_lens.errors import InputError
from vlm_lens.probes.linear.examples import Examples

DRAWS = 1000
ENDS = (0.025, 0.975)


@dataclass(frozen=True)
class Fitting:
    """How each site is fitted. With `whole_samples`, the control moves a sample's rows' classes together."""

    classifier: Any
    folds: int
    seed: int
    whole_samples: bool


def fit_sites(
    examples: Mapping[str, Examples], fitting: Fitting, progress: bool
) -> tuple[xr.Dataset, list[str]]:
    """The scores and weights of every site, and notes on them."""
    classes, notes = _choose_classes([one.table for one in examples.values()], fitting.folds)
    parts = []
    stopped = []
    for site, one in tqdm(examples.items(), "Fitting probes", unit="site", disable=not progress):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            parts.append(_fit_site(one, classes, fitting))
        if any(issubclass(warning.category, ConvergenceWarning) for warning in caught):
            stopped.append(site)
    if stopped:
        notes.append(
            f"The classifier didn't converge at {len(stopped)} site(s), such as {stopped[0]}. Give one with a higher "
            "max_iter or a lower C."
        )
    sites = xr.DataArray(np.array(list(examples), dtype=object), dims="site")
    return xr.concat(parts, sites, join="outer", data_vars="all"), notes


def _choose_classes(tables: list[pd.DataFrame], folds: int) -> tuple[list[str], list[str]]:
    """Those with a photo for each fold at every site, so that all sites answer the same question."""
    photos = (
        pd.concat([table.groupby("class")["photo"].nunique() for table in tables], axis=1)
        .fillna(0)
        .min(axis=1)
    )
    classes = sorted(photos.index[photos >= folds])
    if len(classes) < 2:
        found = [f"{name!r} is in {count:.0f}" for name, count in photos.sort_values(ascending=False).items()]
        raise InputError(
            f"A linear probe needs two classes that are each in at least {folds} photos, one for each fold. Use more "
            f"photos or fewer folds, and check the label.{first_few(found) if found else ' No example has a class.'}"
        )
    rare = sorted(photos.index[photos < folds])
    note = (
        f"{len(rare)} class(es) in fewer than {folds} photos were left out, such as {next(iter(rare), '')!r}."
    )
    return classes, [note] if rare else []


def _fit_site(examples: Examples, classes: list[str], fitting: Fitting) -> xr.Dataset:
    x = examples.read().numpy()
    kept = examples.table["class"].isin(classes) & ~np.isnan(x).any(1)
    # Sorted, so that the order of the data changes nothing.
    table = examples.table[kept].sort_values(["photo", "sample"], kind="stable")
    x = x[table.index]
    y = pd.Index(classes).get_indexer(table["class"])
    photos = pd.factorize(table["photo"])[0]
    shuffled = _shuffled(
        y, pd.factorize(table["sample"])[0] if fitting.whole_samples else np.arange(len(y)), fitting.seed
    )

    scores, recall = _cross_validate(x, y, photos, len(classes), fitting)
    control, _ = _cross_validate(x, shuffled, photos, len(classes), fitting)
    arrays: dict[str, Any] = {}
    for name, values in (
        ("balanced_accuracy", scores),
        ("control", control),
        ("selectivity", scores - control),
    ):
        low, high = np.quantile(values[1:], ENDS)
        arrays |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
    weight, bias = _weights(_pipeline(fitting).fit(x, y))
    arrays |= {
        "balanced_accuracy_sem": scores[1:].std(),
        "balanced_accuracy_count": photos.max() + 1,
        "chance": 1 / len(classes),
        "recall": ("label", recall),
        "examples": ("label", np.bincount(y, minlength=len(classes))),
        "weight": (("label", "d"), weight),
        "bias": ("label", bias),
        "centre": ("d", x.mean(0, dtype=np.float64).astype(np.float32)),
    }
    return xr.Dataset(arrays, {"label": np.array(classes, dtype=object), "d": np.arange(x.shape[1])})


def _shuffled(
    y: Int[np.ndarray, " row"], units: Int[np.ndarray, " row"], seed: int
) -> Int[np.ndarray, " row"]:
    """The classes, moved at random among units, each of which has one."""
    firsts = np.unique(units, return_index=True)[1]
    return np.take(np.random.default_rng(seed).permutation(y[firsts]), units)


def _cross_validate(
    x: Float[np.ndarray, "row d"],
    y: Int[np.ndarray, " row"],
    photos: Int[np.ndarray, " row"],
    classes: int,
    fitting: Fitting,
) -> tuple[Float[np.ndarray, " draw"], Float[np.ndarray, " label"]]:
    """The balanced accuracy of held-out predictions, then that of each resampling of photos; and each recall."""
    folds = StratifiedGroupKFold(fitting.folds, shuffle=True, random_state=fitting.seed)
    splits = [(fit, test) for fit, test in folds.split(x, y, photos) if len(test)]
    if any(len(np.unique(y[fit])) < 2 for fit, _ in splits):
        raise InputError("One fold has every example of a class. Use more photos, or another seed.")
    right = cross_val_predict(_pipeline(fitting), x, y, cv=splits) == y
    count = photos.max() + 1
    hits, totals = np.zeros((2, count, classes))
    np.add.at(hits, (photos, y), right)
    np.add.at(totals, (photos, y), 1)
    # The same draws for every site and for the control, so that their differences are paired.
    random = np.random.default_rng(fitting.seed)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(DRAWS))
    with np.errstate(invalid="ignore"):  # a draw may lack a class
        recalls = np.stack([(times @ hits) / (times @ totals) for times in (np.ones(count), *draws)])
    return np.nanmean(recalls, 1), recalls[0]


def _pipeline(fitting: Fitting) -> Any:
    default = LogisticRegression(C=0.1, class_weight="balanced", max_iter=500)
    return make_pipeline(
        StandardScaler(), default if fitting.classifier is None else clone(fitting.classifier)
    )


def _weights(pipeline: Any) -> tuple[Float[np.ndarray, "label d"], Float[np.ndarray, " label"]]:
    """For activations as they are, and with a row for each class also where there are only two."""
    scaler, classifier = pipeline[0], pipeline[1]
    if not hasattr(classifier, "coef_"):
        raise InputError(f"{classifier!r} isn't linear: it has no coef_. Use one from sklearn.linear_model.")
    weight = np.atleast_2d(classifier.coef_) / scaler.scale_
    bias = classifier.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:
        weight = np.concatenate([-weight, weight]) / 2
        bias = np.concatenate([-bias, bias]) / 2
    return weight.astype(np.float32), bias.astype(np.float32)
