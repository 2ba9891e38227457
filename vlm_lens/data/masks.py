"""Folders of photos and class-index masks, as ADE20K, Pascal VOC and most labelling tools write them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageOps

from vlm_lens.data.coco import Concepts
from vlm_lens.data.labelled import VOID, DrawnOn, LabelledData, LabelledPhoto, Mask, look_up, open_image
from vlm_lens.data.names import Names, read_names
from vlm_lens.data.photos import find_photos
from vlm_lens.data.places import Place, folder_at
from vlm_lens.errors import InputError

SPLITS = (("train", "training", "fit"), ("val", "validation", "valid", "heldout", "test"))
PHOTO_FOLDERS = ("images", "photos")
MASK_FOLDERS = ("masks", "annotations", "labels")
NAME_FILES = tuple(
    f"{stem}.{suffix}"
    for stem in ("names", "classes", "labels", "id2label")
    for suffix in ("txt", "csv", "json")
)


def mask_folders(
    root: str | os.PathLike[str],
    names: Names | None = None,
    *,
    void: Iterable[int] | int | None = None,
    splits: tuple[str, str] | None = None,
    drawn_on: DrawnOn | None = None,
) -> LabelledData:
    """Read photos, each with a mask of the same name whose pixel values are class indices.

    Args:
        root: Holds `SPLIT/images` and `SPLIT/masks`, or `images/SPLIT` and `masks/SPLIT`.
        names: The name of each value: a list (counted from 0), a mapping, or a file of either. By default
            `names.txt` or the like in `root`.
        void: Mask values that are no concept. By default -1, 255 and 65535, unless they have a name.
        splits: The folders to fit on and to hold out. By default `train` and `val`, or the like.
        drawn_on: Whether masks of EXIF-rotated photos lie on their pixels as "stored" or "upright".
    """
    folder = folder_at(root)
    if names is None and (names := _child(folder, NAME_FILES)) is None:
        raise InputError(f"Found no names.txt in {folder}. Write one name a line there, or pass names=.")
    named, concepts = read_names(names), Concepts()
    if void is None:
        void = {-1, 255, 65535} - set(named)
    index = dict.fromkeys([void] if isinstance(void, int) else void, VOID)
    index |= {value: concepts.add(name) for value, name in named.items() if value not in index}
    choices = SPLITS if splits is None else [(split,) for split in splits]
    fit, heldout = (_split(folder, choice, index, drawn_on) for choice in choices)
    return LabelledData(folder.name, tuple(concepts.names), fit, heldout)


def _child(folder: Path | None, names: Sequence[str]) -> Path | None:
    """The first of `names` that is in the folder, in any letter case."""
    there = {path.name.casefold(): path for path in folder.iterdir()} if folder and folder.is_dir() else {}
    return next((there[name.casefold()] for name in names if name.casefold() in there), None)


def _split(
    root: Path, choices: Sequence[str], index: dict[int, int], drawn_on: DrawnOn | None
) -> tuple[LabelledPhoto, ...]:
    for split in choices:
        photo_folder, mask_folder = (
            _child(_child(root, [split]), kind) or _child(_child(root, kind), [split])
            for kind in (PHOTO_FOLDERS, MASK_FOLDERS)
        )
        if photo_folder and mask_folder:
            break
    else:
        raise InputError(
            f"Expected {choices[0]}/images and {choices[0]}/masks in {root}, or images/{choices[0]} and "
            f"masks/{choices[0]}. Name other splits with splits=."
        )
    photos, masks = _by_stem(photo_folder), _by_stem(mask_folder)
    # A file without its partner is listed too, so that `validate` names it.
    return tuple(
        LabelledPhoto(
            f"{split}/{stem}",
            Place(photos.get(stem, photo_folder / f"{stem}.jpg")),
            partial(_read_mask, Place(masks.get(stem, mask_folder / f"{stem}.png")), index),
            None if stem in masks else (),
            drawn_on,
        )
        for stem in sorted({*photos, *masks})
    )


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in find_photos(folder):
        if (other := found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise InputError(f"{other} and {path.name} share a name, so they can't be paired. Rename one.")
    return found


def _read_mask(file: Place, index: dict[int, int]) -> Mask:
    image = open_image(file)
    if image.format in ("JPEG", "MPO"):
        raise InputError(f"{file} is a JPEG, whose compression changes class indices. Export masks as PNG.")
    values = np.asarray(ImageOps.exif_transpose(image))  # a palette image gives its indices
    if values.ndim == 3:
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise InputError(f"{file} holds colours, not class indices. Export it as greyscale or palette.")
        values = values[..., 0]
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise InputError(f"{file} holds fractions, not class indices. Resize masks by nearest neighbour.")
    mask, seen = look_up((values != 0 if values.dtype == bool else values).astype(np.int32), index)
    if unknown := [value for value in seen if value not in index]:
        raise InputError(
            f"{file} holds the value {unknown[0]}, which has no name. Names count from 0 unless they are "
            "numbered: add it to them, or to void=."
        )
    return mask
