"""A bounded, seeded sample of image and text tokens, and its principal axes."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlm_lens.engine.context import Context
from vlm_lens.engine.reducers import Reducer
from vlm_lens.stats.pca import balanced_pca, principal_angles

COMPONENTS = 3


class PCAReducer(Reducer):
    """Each token draws a seeded key, and those with the lowest keys stay: a uniform sample that merges exactly.

    For each modality the state has `keys` [token], `x` [layer, token, d], and over all tokens seen, `sum`
    [layer, d] and `count`.
    """

    def __init__(self, image: list[str], text: list[str], settings: dict[str, Any]) -> None:
        self.names = {"image": image, "text": text}
        self.sites = {**dict.fromkeys(image, "image"), **dict.fromkeys(text, settings["text"])}
        self.max_tokens = settings["max_tokens"]
        self.seed = settings["seed"]
        self.normalise = settings["normalise"]

    def read(self, x: Float[Tensor, "token d"], ctx: Context) -> tuple[Tensor, Tensor, Tensor, int]:
        x = torch.nn.functional.normalize(x, dim=-1) if self.normalise else x
        keys = torch.rand(len(x), generator=ctx.generator(self.seed, shared=True), dtype=torch.float64)
        keys, lowest = keys.topk(min(len(x), self.max_tokens), largest=False)
        return keys, x[lowest.to(x.device)].cpu(), x.sum(0).cpu(), len(x)

    def update(self, state: Any, readings: dict[str, Any], ctx: Context) -> dict[str, Any]:
        new = {}
        for modality, names in self.names.items():
            keys, x, sums, counts = zip(*(readings[name] for name in names), strict=True)
            new[modality] = {
                "keys": keys[0],
                "x": torch.stack(x),
                "sum": torch.stack(sums).double(),
                "count": counts[0],
            }
        new["samples"] = {"count": 1}
        return new if state is None else self.merge(state, new)

    def merge(self, a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        merged = {modality: self._lowest(a[modality], b[modality]) for modality in self.names}
        return {**merged, "samples": {"count": a["samples"]["count"] + b["samples"]["count"]}}

    def _lowest(self, a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        keys = torch.cat([a["keys"], b["keys"]])
        keys, lowest = keys.topk(min(len(keys), self.max_tokens), largest=False)
        x = torch.cat([a["x"], b["x"]], 1).index_select(1, lowest)
        return {"keys": keys, "x": x, "sum": a["sum"] + b["sum"], "count": a["count"] + b["count"]}

    def export(self, state: dict[str, Any]) -> dict[str, Any]:
        image = state["image"]
        text = state["text"]
        layers = [_describe(a.double(), b.double()) for a, b in zip(image["x"], text["x"], strict=True)]
        return {
            **{name: torch.stack([layer[name] for layer in layers]) for name in layers[0]},
            "centroid_cosine": torch.nn.functional.cosine_similarity(image["sum"], text["sum"], dim=-1),
            "kept": (len(image["keys"]), len(text["keys"])),
            "text_per_sample": text["count"] / state["samples"]["count"],
        }


def _describe(image: Float[Tensor, "a d"], text: Float[Tensor, "b d"]) -> dict[str, Tensor]:
    points, explained = balanced_pca(image, text, COMPONENTS)
    fields = {"points": points, "explained": explained, "angles": principal_angles(image, text, COMPONENTS)}
    return {
        name: torch.nn.functional.pad(value, (0, COMPONENTS - value.shape[-1]), value=torch.nan)
        for name, value in fields.items()
    }
