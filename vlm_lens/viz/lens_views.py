"""A result's patches cut into what one panel shows: a photo with its tiles, its thumbnail, or a video's frame."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from vlm_lens.data.previews import Preview, frame_of
from vlm_lens.viz.drawable import Drawable


@dataclass
class ShownPhoto:
    sample: str
    part: str  # which of the sample's views it is, such as "image 1, thumbnail"; "" for the only one
    photo: Preview
    data: xr.Dataset  # of one sample, and only this view's patches
    patches: Int[np.ndarray, " patch"]  # their places among the sample's
    is_thumbnail: bool
    is_alone: bool  # no other view shows the same photo or frame

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [PurePath(self.sample).name, self.part]))

    @property
    def hatched(self) -> str:
        """What to call the pixels that no patch covers. A thumbnail may see what its tiles miss."""
        return "never seen" if self.is_alone else "not in this view"

    @property
    def boxes(self) -> Float[np.ndarray, "patch 4"]:
        return np.stack([self.data[edge].to_numpy() for edge in ("x0", "y0", "x1", "y1")], -1)


def views(result: Drawable) -> list[ShownPhoto]:
    """Of every sample of a lens result whose photos were kept."""
    data = result.dataset
    axes = [
        dim for dim in ("sample", "site", "rank", "chosen") if dim in data.coords and dim not in data.dims
    ]
    data = data.expand_dims(axes)
    kept = [number for number, name in enumerate(data["sample"].to_numpy()) if name in result.photos]
    return [view for number in kept for view in sample_views(result, data.isel(sample=number))]


def sample_views(result: Drawable, sample: xr.Dataset) -> list[ShownPhoto]:
    """Of one sample, given its part of the result. There are none if its photos weren't kept."""
    name = sample["sample"].item()
    if not (photos := result.photos.get(name, [])):
        return []
    keys = np.stack([sample[field].to_numpy() for field in ("image", "frame", "overview")], -1)
    placed = sample["x0"].notnull().to_numpy()
    every = np.unique(keys[placed], axis=0).astype(int)
    found = []
    for image, frame, overview in every:
        if (photo := frame_of(photos[image], frame)) is None:
            continue
        words = [f"{'image' if frame < 0 else 'video'} {image}"] * (len(photos) > 1)
        words += [f"frame {frame}"] * int(frame >= 0) + ["thumbnail"] * int(overview)
        mine = np.flatnonzero(placed & (keys == (image, frame, overview)).all(-1))
        alone = (every[:, :2] == (image, frame)).all(-1).sum() == 1
        found.append(
            ShownPhoto(name, ", ".join(words), photo, sample.isel(patch=mine), mine, bool(overview), alone)
        )
    return found


def transport_caption(result: Drawable) -> str:
    about = result.meta["transport"]
    if about["method"] == "identity":
        return "plain decoding (identity transport)"
    fitted = f", fitted on {about['photos']} photos" if about["photos"] else ""
    if original := about.get("transferred_from"):
        settings = f" with {original['processor_kwargs']}" if original["processor_kwargs"] else ""
        fitted += f", transferred from {original['model']['name']}{settings}"
    return f"{'shipped ' * (about['source'] == 'shipped')}{about['method']} transport{fitted}"
