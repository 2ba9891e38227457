"""Each detector's best, typical and worst held-out photo, small enough for one page to hold them all.

examples  for each detector, [photo, IoU, fired bits] up to three times, from best to worst
photos    id, size, picture, the concepts in it, its mask as indices into those, and which of `boxes` it has
boxes     uint16 corners, with 65,535 for the photo's far edge
"""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from vlm_lens.concepts.search.on_server.split import Layout
from vlm_lens.concepts.store import Tensors
from vlm_lens.data.labelled import LabelledPhoto

BUDGET = 18_000_000  # bytes of text for all the photos and masks
SIDES = (400, 320, 256, 192, 160, 128, 96, 64, 48, 32)


class Gallery:
    def __init__(
        self, photos: Sequence[LabelledPhoto], layouts: list[Layout], labelled: Float[Tensor, "photo concept"]
    ) -> None:
        self.photos = photos
        self.layouts = layouts
        self.labelled = labelled.numpy()
        self.examples: list[list[list[Any]]] = []
        self._used: dict[int, int] = {}
        self._patches = np.array([len(layout["cells"]) for layout in layouts])
        self._places = (self.labelled > 0).cumsum(1) - 1  # of each concept among those in its photo
        self._starts = np.cumsum([0, *(self._patches * (self._places[:, -1] + 1))])

    def add(self, outcome: Tensors, upsample: int) -> None:
        """One arm's detectors, in the order of the concepts."""
        both = outcome["intersection"].numpy()
        fires = np.unpackbits(outcome["fires"].numpy())
        union = outcome["fired"].numpy() + self.labelled - both
        for concept, pixels in enumerate(self.labelled.T):
            photos = np.flatnonzero((pixels > 0) & np.isfinite(both[:, concept]))
            iou = both[photos, concept] / union[photos, concept]
            # Among equals, the worst is the one that misses the most.
            order = np.lexsort((pixels[photos], -iou))
            examples = []
            for rank in sorted({0, len(order) // 2, len(order) - 1}) if len(order) else ():
                photo = int(photos[order[rank]])
                start = self._starts[photo] + self._places[photo, concept] * self._patches[photo]
                bits = fires[start * upsample**2 : (start + self._patches[photo]) * upsample**2]
                number = self._used.setdefault(photo, len(self._used))
                examples.append(
                    [number, round(float(iou[order[rank]]), 4), _text(np.packbits(bits).tobytes())]
                )
            self.examples.append(examples)

    def document(self) -> dict[str, Any]:
        used = list(self._used)
        trial = used[:: max(1, len(used) // 16)]
        for side in SIDES:
            sizes = [len(one["picture"]) + len(one["mask"]) for one in (self._photo(i, side) for i in trial)]
            if sum(sizes) * len(used) <= BUDGET * len(sizes):
                break
        photos = [self._photo(index, side) for index in used]
        boxes = dict[str, int]()
        for photo in photos:  # most models cut every photo alike
            photo["boxes"] = boxes.setdefault(photo["boxes"], len(boxes))
        return {"examples": self.examples, "photos": photos, "boxes": list(boxes)}

    def _photo(self, index: int, side: int) -> dict[str, Any]:
        photo = self.photos[index]
        layout = self.layouts[index]
        file = io.BytesIO()
        picture = photo.image()
        present = layout["present"].numpy()
        corners = layout["boxes"].numpy() / np.tile(picture.size, 2)
        picture.thumbnail((side, side))
        picture.info.clear()  # a colour profile can outweigh the picture
        picture.save(file, "WEBP", quality=60, method=2)
        mask = np.asarray(Image.fromarray(photo.mask()).resize(picture.size, Image.Resampling.NEAREST))
        places = np.where(mask < 0, 0, np.searchsorted(present, mask) + 1)
        return {
            "id": photo.id,
            "size": picture.size,
            "picture": _text(file.getvalue()),
            "concepts": present.tolist(),
            "mask": _packed(places),
            "boxes": _packed(np.rint(corners.clip(0, 1) * 65_535)),
        }


def _packed(numbers: np.ndarray) -> str:
    return _text(zlib.compress(numbers.astype("<u2").tobytes()))


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
