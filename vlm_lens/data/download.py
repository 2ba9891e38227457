"""Fetch COCO Panoptic's labels and only the photos of a subset, resuming after any interruption."""

from __future__ import annotations

import http.client
import os
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from vlm_lens.data.labelled import LabelledData, open_image
from vlm_lens.data.labelled.panoptic import coco_panoptic
from vlm_lens.data.labelled.zips import Place, find
from vlm_lens.errors import InputError, VLMLensError

COCO_URL = "http://images.cocodataset.org"
ANNOTATIONS = "panoptic_annotations_trainval2017.zip"
SPLITS = ("train2017", "val2017")
WAITS = (0, 1, 4, 10)  # seconds before each attempt


class DownloadError(VLMLensError, OSError):
    """A file could not be fetched. What has arrived is kept for the next try."""


def download_coco(
    root: str | os.PathLike[str],
    *,
    fit: int | None,
    heldout: int | None,
    seed: int = 0,
    url: str = COCO_URL,
    workers: int = 8,
) -> LabelledData:
    """`coco_panoptic(root).subset(fit, heldout, seed=seed)`, after fetching whatever that lacks.

    Args:
        fit: How many photos of train2017, or None for all.
        heldout: How many photos of val2017, or None for all.
        url: COCO's site, or a mirror with the same layout.
        workers: How many photos to fetch at a time.
    """
    folder, url = Path(root).expanduser().absolute(), url.rstrip("/")
    folder.mkdir(parents=True, exist_ok=True)
    if not all(find(folder, f"panoptic_{split}{suffix}") for split in SPLITS for suffix in (".json", "")):
        with tqdm(desc="COCO's labels", unit="B", unit_scale=True, disable=None) as bar:
            _fetch(f"{url}/annotations/{ANNOTATIONS}", folder / ANNOTATIONS, _zip_is_whole, bar)
    data = coco_panoptic(folder).subset(fit, heldout, seed=seed)

    jobs = []
    for split, photos in zip(SPLITS, (data.fit, data.heldout), strict=True):
        for file in (photo.file for photo in photos if not photo.file.is_file()):
            # The name comes from a downloaded file, and must not choose where we write.
            if file.inside or file.path.parent.name != split or not _is_within(file.path, folder):
                raise InputError(f"{file} is missing, and only {split}/ in {folder} can be added to.")
            source = f"{url}/{split}/{urllib.parse.quote(file.path.name)}"
            jobs.append(partial(_fetch, source, file.path, _photo_is_whole))
    with ThreadPoolExecutor(workers) as pool:
        # On a failure or Ctrl-C, map cancels the jobs that have not started.
        done = pool.map(lambda job: job(), jobs)
        list(tqdm(done, desc="COCO's photos", total=len(jobs), disable=None if jobs else True))
    return data


def _is_within(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and ".." not in path.relative_to(folder).parts


def _fetch(url: str, path: Path, is_whole: Callable[[Path], bool], bar: tqdm | None = None) -> None:
    """Grow a hidden part file, and give it the real name only when it is complete and readable."""
    part = path.with_name(f".{path.name}.part")
    for wait in WAITS:
        time.sleep(wait)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _continue(url, part, bar)
            if is_whole(part):
                part.replace(path)
                return
            part.unlink()
            fault = "what arrived is damaged, or not that kind of file"
        except (OSError, http.client.HTTPException) as error:
            fault = str(error)
            if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404):
                break
    raise DownloadError(
        f"Could not fetch {url}: {fault}. Run this again to resume, or give a mirror as url=."
    )


def _continue(url: str, part: Path, bar: tqdm | None) -> None:
    held = part.stat().st_size if part.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    try:
        reply = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        error.close()
        if held and error.code == 416:  # nothing is left to send
            return
        raise
    with reply, part.open("ab" if reply.status == 206 else "wb") as file:
        size = file.tell() + int(reply.headers.get("Content-Length", 0))
        if size - file.tell() > shutil.disk_usage(part.parent).free:
            raise OSError(f"its {size:,} bytes don't fit on the disk of {part.parent}")
        if bar is not None:
            bar.reset(size or None)
            bar.update(file.tell())
        while block := reply.read1(2**20):
            file.write(block)
            if bar is not None:
                bar.update(len(block))
        if file.tell() < size:
            raise OSError(f"the connection closed after {file.tell():,} of {size:,} bytes")


def _zip_is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False


def _photo_is_whole(path: Path) -> bool:
    try:
        open_image(Place(path))
    except InputError:
        return False
    return True
