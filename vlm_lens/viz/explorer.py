"""The concept study's explorer: one page that holds its data, photos, style and script."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vlm_lens.storage.files import to_json
from vlm_lens.viz.depth import CAUSAL_EDITS, CAUSAL_SERIES, DASHES, colour, series_name
from vlm_lens.viz.style import short_names
from vlm_lens.viz.templating import templates

SHOWN = ("detectors", "summary", "best_sites", "overall", "comparisons")


def explorer(meta: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], gallery: Mapping[str, Any]) -> str:
    transports = meta["transports"]
    series = set(tables["summary"][["transport", "control"]].itertuples(index=False, name=None))
    data = {
        **{name: meta[name] for name in ("sites", "transports", "concepts", "common", "bar", "scoring")},
        **{name: _columns(tables[name]) for name in SHOWN},
        "labels": short_names(meta["sites"]),
        "series": [
            [transport, control, series_name(transport, control), colour(transport, transports), dashes]
            for transport in [*transports, ""]
            for control, dashes in DASHES.items()
            if (transport, control) in series
        ],
        "examples": gallery["examples"],
    }
    if "causal" in tables:
        data["causal"] = {"table": _columns(tables["causal"]), "series": CAUSAL_SERIES, **meta["causal"]}
    hidden = ("concepts", "common", "maps", "notes", "warnings", "run", "units_model")
    provenance = {name: value for name, value in meta.items() if name not in hidden}
    provenance["model"] = {name: value for name, value in meta["model"].items() if name != "weights"}
    page = templates().get_template("explorer.html")
    return page.render(
        meta=meta,
        causal_edits=CAUSAL_EDITS,
        data=base64.b64encode(zlib.compress(json.dumps(data).encode())).decode(),
        gallery={"photos": gallery["photos"], "boxes": gallery["boxes"]},
        provenance=json.dumps(json.loads(to_json(provenance)), indent=1, ensure_ascii=False),
    )


def _columns(table: pd.DataFrame) -> Any:
    """NaN becomes null, and so does the threshold of a detector that fires everywhere."""
    return json.loads(table.to_json(orient="split", index=False, double_precision=5))
