"""Where labelled data sets keep their masks, so that a root can be read as a folder of photos."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

PHOTO_FOLDERS = ("images", "photos")
MASK_FOLDERS = ("masks", "annotations", "labels")
# With those of Pascal VOC, in lower case.
_PHOTO_FOLDERS = {*PHOTO_FOLDERS, "jpegimages"}
_MASK_FOLDERS = {*MASK_FOLDERS, "segmentationclass", "segmentationclassaug", "segmentationobject"}
_COCO_MASKS = re.compile(r"panoptic_.+|stuff_.+_pixelmaps")
_MASK_WORD = re.compile(r"^(mask|seg|label|gt)[_-]|[_.-][a-z]+$", re.IGNORECASE)  # as in a_1_mask.png


def without_masks(files: list[Path], root: Path) -> list[Path]:
    """The files under `root`, less those in its subfolders of masks.

    A folder's name isn't enough, since masks/ may hold photos of masks. What lies around it must agree.
    """
    inside: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        inside[file.parent].append(file)
    below: dict[Path, list[Path]] = defaultdict(list)
    for folder, held in inside.items():
        for name in (relative := folder.relative_to(root), *relative.parents)[:-1]:
            below[root / name] += held
    masks = {
        file
        for folder, held in below.items()
        if _pairs_with_photos(folder, below) or _holds_coco_masks(folder, held, files)
        for file in held
    }
    return [file for file in files if file not in masks]


def _pairs_with_photos(folder: Path, below: dict[Path, list[Path]]) -> bool:
    """Whether it is masks/ or the like, with an image named as one in the images/ beside it.

    A folder beside it also holds photos if it has a subfolder's name, as train2017/ does for annotations/train2017/.
    """
    if folder.name.casefold() not in _MASK_FOLDERS:
        return False
    beside = [
        other
        for other in folder.parent.iterdir()
        if other != folder and (other.name.casefold() in _PHOTO_FOLDERS or folder / other.name in below)
    ]
    photos = {file.stem for other in beside for file in below.get(other, ())}
    return any(file.stem in photos or _MASK_WORD.sub("", file.stem) in photos for file in below[folder])


def _holds_coco_masks(folder: Path, held: list[Path], files: list[Path]) -> bool:
    """Whether it is named as COCO's folders of masks are, and has their JSON file or their photos with it."""
    if not _COCO_MASKS.fullmatch(folder.name):
        return False
    stems = {file.stem for file in held if file.suffix.lower() == ".png"}
    own = set(held)
    others = (file for file in files if file not in own)
    return bool(stems) and any(file.name == f"{folder.name}.json" or file.stem in stems for file in others)
