"""Draws the manual's pictures with SmolVLM-256M: `python docs/tools/draw.py [NAME ...]`.

Each file NAME.py in pictures/ has a function `draw(model, photos)`. It gets the untiled model and the package's
example photos by name (cat, astronaut, coffee and rocket), and yields pairs of a file name in docs/images/ and a
matplotlib figure or a Pillow image.
"""

import io
import runpy
import sys
from pathlib import Path

from PIL import Image

import vlm_lens as vl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCRIPTS = Path(__file__).with_name("pictures")
IMAGES = Path(__file__).parents[1] / "images"
WIDEST = 1200  # pixels


def save(picture, path):
    """Small enough to keep in the repository: photos as JPEG, and line drawings as PNG."""
    if not isinstance(picture, Image.Image):
        buffer = io.BytesIO()
        picture.savefig(buffer, format="png", dpi=min(110, WIDEST / picture.get_figwidth()))
        picture = Image.open(buffer)
    picture = picture.convert("RGB")
    if path.suffix == ".png":
        picture.save(path, optimize=True)
    else:
        picture.save(path, quality=82, optimize=True)


def main(names):
    scripts = [SCRIPTS / f"{name}.py" for name in names] or sorted(SCRIPTS.glob("*.py"))
    drawers = [runpy.run_path(str(script))["draw"] for script in scripts]
    model = vl.load(MODEL, untiled=True, device_map="cpu")
    photos = {sample.id: sample.images for sample in vl.data.example_photos()}
    for draw in drawers:
        for name, picture in draw(model, photos):
            save(picture, IMAGES / name)
            print(f"Wrote {IMAGES / name}")


if __name__ == "__main__":
    main(sys.argv[1:])
