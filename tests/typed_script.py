"""A user's script, which `make lint` gives to mypy: the lazily imported names must have their types."""

from __future__ import annotations

from typing import assert_type

import vlm_lens as vl
from vlm_lens.adapters.batch import Batch
from vlm_lens.data.samples import Sample
from vlm_lens.model.hooked_vlm import HookedVLM
from vlm_lens.results.result import Result


def script() -> None:
    model = assert_type(vl.load("a/model"), HookedVLM)
    photos = assert_type(vl.data.example_photos(), list[Sample])
    assert_type(model.prepare("cat.jpg", "What is this?"), Batch)
    assert_type(model.probe(photos, {"cka": vl.probes.CKA()})["cka"], Result)
    assert_type(vl.__version__, str)

    # Strict mypy reports an ignore that it doesn't need, so these mistakes must be caught.
    vl.lode("a/model")  # type: ignore[attr-defined]
    vl.load("a/model", untiled="yes")  # type: ignore[arg-type]
