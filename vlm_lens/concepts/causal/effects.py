"""From the causal test's trials to its table, its columns beside the detectors, and its notes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from vlm_lens.concepts.causal.questions import CROWDED, DIRECTION, PATCHES, SILENT, TESTED, Causal
from vlm_lens.concepts.intervals import interval, resample
from vlm_lens.concepts.settings import Settings

FEWEST_PHOTOS = 5  # for an interval; that of one photo would have no width
UNLIKELY = 0.05  # a mean probability below which the answer is probably not the model's word for yes


def means(trials: pd.DataFrame, settings: Settings) -> dict[str, Any]:
    """Over the tested trials. Intervals resample photos, each with all its questions."""
    tested = trials[trials["status"] == TESTED]
    tested = tested.assign(difference=tested["effect"] - tested["control"], count=1.0)
    sums = tested.groupby("photo")[["effect", "control", "difference", "count"]].sum()
    found: dict[str, Any] = {
        "questions": len(trials),
        **{status: int((trials["status"] == status).sum()) for status in (SILENT, CROWDED, TESTED)},
        "photos": len(sums),
        "fired": tested["fired"].mean(),
        "baseline_probability": np.exp(tested["baseline"]).mean(),
    }
    values = torch.full((3, 3), math.nan, dtype=torch.float64)
    if len(sums):
        drawn = resample(len(sums), settings.draws, settings.seed) @ torch.tensor(sums.to_numpy())
        values = torch.stack(interval(drawn[:, :3] / drawn[:, 3:]), 1)
    if len(sums) < FEWEST_PHOTOS:
        values[:, 1:] = math.nan
    for name, row in zip(("effect", "control", "difference"), values.tolist(), strict=True):
        found |= dict(zip((name, f"{name}_low", f"{name}_high"), row, strict=True))
    return found


def by_site(trials: pd.DataFrame, sites: list[str], transport: str, settings: Settings) -> pd.DataFrame:
    groups = dict(iter(trials.groupby(["site", "edit"])))
    return pd.DataFrame(
        {"site": site, "transport": transport, "edit": edit, **means(groups[site, edit], settings)}
        for edit in (PATCHES, DIRECTION)
        for site in sites
        if (site, edit) in groups
    )


def with_columns(
    detectors: pd.DataFrame, trials: pd.DataFrame, transport: str, settings: Settings
) -> pd.DataFrame:
    """Empty for the detectors that weren't tested."""
    rows = []
    for (concept, site), own in trials.groupby(["concept", "site"]):
        row: dict[str, Any] = {"concept": concept, "site": site, "transport": transport, "upsample": 1}
        found = {edit: means(own[own["edit"] == edit], settings) for edit in (PATCHES, DIRECTION)}
        for edit, one in found.items():
            row |= {f"causal_{edit}{end}": one[f"difference{end}"] for end in ("", "_low", "_high")}
        counts = {"photos": "questions", SILENT: SILENT, CROWDED: CROWDED}
        rows.append(row | {f"causal_{name}": float(found[PATCHES][key]) for name, key in counts.items()})
    return detectors.merge(pd.DataFrame(rows), "left", ["concept", "site", "transport", "upsample"])


def note(trials: pd.DataFrame, causal: Causal) -> str:
    asked = trials.drop_duplicates(["concept", "photo"])
    return (
        f"The causal test asked {len(asked)} question(s) about {asked['concept'].nunique()} concept(s) of "
        f"{asked['photo'].nunique()} held-out photo(s). Unedited, {causal.answer!r} has a mean probability of "
        f"{np.exp(asked['baseline']).mean():.2f}. Patches aren't tested where the detector is silent, or crowded: "
        "firing on over half of the photo."
    )


def warnings(trials: pd.DataFrame, causal: Causal, coarse: bool, tiled: bool) -> list[str]:
    found = []
    if (yes := np.exp(trials["baseline"]).mean()) < UNLIKELY:
        found.append(
            f"The unedited model gives {causal.answer!r} a mean probability of only {yes:.2g}, so the causal test "
            "may not follow its yes. See what it replies, and set causal_answer or causal_question."
        )
    sizes = trials[["effect", "control"]].abs().max(axis=1).groupby(trials["site"], sort=False).max()
    if idle := list(sizes.index[sizes == 0]):
        found.append(
            f"No edit at {', '.join(idle)} changed the answer at all. The text probably can't read visual tokens "
            "from there, as after the last block, so those zeros say nothing about the detectors."
        )
    if coarse:
        found.append("In half precision, log-probabilities are rounded, which blurs small causal effects.")
    if tiled:
        found.append(
            "The causal test ablates patches in the tiles, and a thumbnail still shows them, so an effect is that of "
            "the tiles alone. Use an untiled view if the model has one."
        )
    return found
