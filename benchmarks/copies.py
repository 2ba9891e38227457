"""How often near copies are missed or wrongly found, and how long the search takes.

python benchmarks/copies.py PHOTOS...

The folders hold photos that all differ, such as COCO's train2017 and val2017.
"""

import io
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import vlm_lens as vl
from vlm_lens.data.photos import find_photos
from vlm_lens.data.photos.copies import find_copies, find_signed_copies, make_thumbnails, sign_thumbnails


def saved(photo, form="JPEG", **options):
    file = io.BytesIO()
    photo.save(file, form, **options)
    return vl.data.load_photo(file.getvalue())


def scaled(photo, factor, how=Image.Resampling.BICUBIC):
    return photo.resize((round(photo.width * factor), round(photo.height * factor)), how)


CHANGES = {
    "JPEG, quality 75": saved,
    "JPEG, quality 30": lambda photo: saved(photo, quality=30),
    "JPEG, quality 10": lambda photo: saved(photo, quality=10),
    "WebP, quality 50": lambda photo: saved(photo, "WEBP", quality=50),
    "half the size, JPEG": lambda photo: saved(scaled(photo, 1 / 2)),
    "an eighth of the size, JPEG": lambda photo: saved(scaled(photo, 1 / 8)),
    "224 by 224, JPEG": lambda photo: saved(photo.resize((224, 224))),
    "half the size, nearest neighbour": lambda photo: scaled(photo, 1 / 2, Image.Resampling.NEAREST),
    "a quarter of the size, nearest neighbour": lambda photo: scaled(photo, 1 / 4, Image.Resampling.NEAREST),
    "edges cropped by 5% of the width": lambda photo: ImageOps.crop(photo, photo.width // 20),
}


def page(seed):
    """Every page has the same margins and lines, and only its words differ."""
    random = np.random.default_rng(seed)
    sheet = Image.new("RGB", (480, 640), "white")
    for top in range(50, 590, 15):
        line = "".join(random.choice(list("etaoinshrdlu  "), 80))
        ImageDraw.Draw(sheet).text((50, top), line, fill="black")
    return sheet


def report_false_copies(name, photos):
    small = list(map(make_thumbnails, photos))
    found = sum(bool(find_copies([one], small[:index])) for index, one in enumerate(small))
    signatures = list(map(sign_thumbnails, small))
    signed = sum(bool(find_signed_copies([one], signatures[:index])) for index, one in enumerate(signatures))
    print(f"{name}: {found} of {len(small):,} taken for a copy of another, and {signed} by signature")


def random_crops(photos, count):
    """Thumbnails with the statistics of real photos, in greater numbers than are at hand."""
    random = np.random.default_rng(0)
    small = [photo.resize((64, 64)) for photo in photos]
    for index in range(count):
        box = [*random.uniform(0, 24, 2), *random.uniform(40, 64, 2)]
        yield make_thumbnails(small[index % len(small)].crop(box))


photos = [vl.data.load_photo(path) for folder in sys.argv[1:] for path in find_photos(Path(folder))]
originals = list(map(make_thumbnails, photos))
for name, change in CHANGES.items():
    changed = [make_thumbnails(change(photo)) for photo in photos]
    found = find_copies(changed, originals)
    missed = sum(found.get(index) != index for index in range(len(photos)))
    signed = find_signed_copies(list(map(sign_thumbnails, changed)), list(map(sign_thumbnails, originals)))
    print(f"{name}: {missed} of {len(photos)} missed, and {len(photos) - len(signed)} by signature")

report_false_copies("These photos", photos)
report_false_copies("vl.testing.photo", (vl.testing.photo(seed=seed) for seed in range(1000)))
report_false_copies("Pages of text", map(page, range(200)))
with tempfile.TemporaryDirectory() as folder:
    scenes = vl.data.coco_panoptic(vl.testing.write_coco(folder, 1000, 1)).fit
    report_false_copies("vl.testing.write_coco", (scene.image() for scene in scenes))

for count in (10_000, 100_000):
    fit, heldout = (list(random_crops(half, count)) for half in (photos[::2], photos[1::2]))
    start = process_time()
    found = find_copies(heldout, fit)
    print(
        f"{count:,} crops against as many of other photos: {len(found)} found in {process_time() - start:.1f} s of CPU"
    )
