"""What the scores share: the maps to compare, each sample's labels, and a result with a row for each mention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from vlm_lens.adapters.tokens import Patches
from vlm_lens.data.photos import load_photo, pixel_hash
from vlm_lens.data.samples import Sample, as_samples, sample_name
from vlm_lens.data.video import is_video
from vlm_lens.engine.reducers import photo_key
from vlm_lens.errors import InputError
from vlm_lens.results.result import Result

CONTROLS = ("chance", "centre")
EDGES = ("x0", "y0", "x1", "y1")


def named_maps(maps: Result | Mapping[str, Result]) -> dict[str, list[xr.Dataset]]:
    """Each result's samples. All must be of the same words."""
    given = {maps.name or "map": maps} if isinstance(maps, Result) else maps
    if not isinstance(given, Mapping) or not given or set(given) & set(CONTROLS):
        raise InputError(f"Give a WordMaps result, or several by name. The names {CONTROLS} are taken.")
    named = {name: samples_of(result, "word_maps", ("word", "patch")) for name, result in given.items()}
    first, *others = [[(one["sample"].item(), words_of(one)) for one in own] for own in named.values()]
    if any(other != first for other in others):
        raise InputError("These maps are of different samples or words. Score them apart.")
    return named


def samples_of(result: Result, kind: str, axes: tuple[str, ...]) -> list[xr.Dataset]:
    if not isinstance(result, Result) or result.kind != kind:
        raise InputError(f"This takes a result of the kind {kind!r}, not {result!r:.80}.")
    if tuple(dim for dim in result.data.dims if dim != "sample") != axes:
        raise InputError(
            f"This takes the axes {', '.join(axes)}, but the result has {', '.join(map(str, result.data.dims))}. "
            "Choose one site and head with .sel(...), and keep all the words."
        )
    data = result.dataset
    return [data.isel(sample=i) for i in range(data.sizes["sample"])] if "sample" in data.dims else [data]


def words_of(sample: xr.Dataset) -> list[str]:
    return [text for text in sample["text"].to_numpy().tolist() if isinstance(text, str) and text]


def patches_of(sample: xr.Dataset) -> Patches:
    """With the padding, which has no place."""
    boxes = torch.tensor(np.stack([sample[edge] for edge in EDGES], -1)).float()
    fields = {
        name: torch.tensor(sample[name].fillna(-1).to_numpy()) for name in ("image", "frame", "overview")
    }
    return Patches(len(boxes), boxes=boxes, **{**fields, "overview": fields["overview"] == 1})


def centrality(patches: Patches, sizes: Sequence[tuple[int, int]]) -> Float[Tensor, " patch"]:
    """Highest at each photo's centre, and equal for patches that are equally far from it."""
    centres = (patches.boxes[:, :2] + patches.boxes[:, 2:]) / 2
    offsets = centres / torch.tensor(sizes)[patches.image.clamp(min=0)] - 0.5
    closeness: Tensor = -offsets.norm(dim=-1).round(decimals=4)
    return closeness


def labelled_samples(probed: Sequence[xr.Dataset], data: Any) -> list[Sample]:
    """The sample in `data` that each was made from: by its id, or if it has none by its photos."""
    by_id: dict[str, list[Sample]] = {}
    by_photo: dict[str, list[Sample]] = {}
    counts = Counter[str]()
    for sample in as_samples(data)[0]:
        if name := sample_name(sample):
            counts[name] += 1
            by_id[name if counts[name] == 1 else f"{name}#{counts[name]}"] = [sample]
        else:
            by_photo.setdefault(_photo_key(sample), []).append(sample)
    return [
        _only(one, by_id.get(one["sample"].item()) or by_photo.get(one["photo"].item(), [])) for one in probed
    ]


def mention_result(
    name: str, rows: Sequence[tuple[xr.Dataset, str]], values: Any, maps: Iterable[str], **more: Any
) -> Result:
    """[sample, map], where a sample stands once for each of its words that was scored."""
    coords = {
        "sample": np.array([sample["sample"].item() for sample, _ in rows], dtype=object),
        "photo": ("sample", np.array([sample["photo"].item() for sample, _ in rows], dtype=object)),
        "text": ("sample", np.array([text for _, text in rows], dtype=object)),
        "map": np.array(list(maps), dtype=object),
    }
    arrays = {name: (("sample", "map"), np.asarray(values, dtype=float))}
    return Result("values", xr.Dataset(arrays, coords), name, meta=more, name=name)


def _only(probed: xr.Dataset, found: list[Sample]) -> Sample:
    name = probed["sample"].item()
    if not found or _photo_key(found[0]) not in ("", probed["photo"].item()):
        raise InputError(
            f"The data lacks {name}, or has another photo for it. Give the samples that were probed."
        )
    if any(other.labels is not found[0].labels for other in found):
        raise InputError(
            f"Several samples show the photo of {name}, with labels of their own. Give them ids."
        )
    if not isinstance(found[0].labels, Mapping):
        raise InputError(
            f"{name} has no labels. Use data.sample(photo), or vl.Sample(photo, labels={{name: mask}})."
        )
    return found[0]


def _photo_key(sample: Sample) -> str:
    """Or "" for a video, which is dear to decode."""
    if any(map(is_video, sample.image_list)):
        return ""
    return photo_key(pixel_hash(load_photo(source)) for source in sample.image_list)
