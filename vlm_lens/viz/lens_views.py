"""A lens result cut into what one panel shows: a photo with its tiles' patches, or its thumbnail's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import xarray as xr
from jaxtyping import Float

from vlm_lens.data.previews import Preview
from vlm_lens.viz.drawable import Drawable


@dataclass
class ShownPhoto:
    title: str
    photo: Preview
    data: xr.Dataset  # of one sample, and only this view's patches

    @property
    def boxes(self) -> Float[np.ndarray, "patch 4"]:
        return np.stack([self.data[edge].to_numpy() for edge in ("x0", "y0", "x1", "y1")], -1)


def views(result: Drawable) -> list[ShownPhoto]:
    """Of every sample whose photos were kept. Of a video only the first frame is."""
    data = result.dataset
    found = []
    data = data.expand_dims([dim for dim in ("sample", "site", "rank") if dim not in data.dims])
    for number, name in enumerate(data["sample"].to_numpy()):
        sample = data.isel(sample=number)
        keys = np.stack([sample[field].to_numpy() for field in ("image", "frame", "overview")], -1)
        placed = sample["x0"].notnull().to_numpy() & (keys[:, 1] <= 0)
        photos = result.photos.get(name, [])
        for image, frame, overview in np.unique(keys[placed], axis=0).astype(int) if photos else ():
            title = PurePath(name).name + f", image {image}" * (len(photos) > 1)
            title += ", first frame" * int(frame == 0) + ", thumbnail" * int(overview)
            mine = placed & (keys == (image, frame, overview)).all(-1)
            found.append(ShownPhoto(title, photos[image], sample.isel(patch=mine)))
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
