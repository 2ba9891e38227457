"""The time and disk that saving a large result takes. The values are random, so no model is needed.

python benchmarks/saving.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

import vlm_lens as vl

random = np.random.default_rng(0)


def names(count):
    return np.array([f"photos/{number:06d}.jpg" for number in range(count)], dtype=object)


def sites(count):
    return np.array([f"blocks.{number}.hook_visual" for number in range(count)], dtype=object)


def activations():
    values = random.standard_normal((36, 1, 64, 576), np.float32)
    data = xr.Dataset(
        {"value": (("sample", "site", "token", "d"), values)}, {"sample": names(36), "site": sites(1)}
    )
    return vl.Result("values", data, "value")


def lens():
    """As `Lens()` gives for 1,000 photos on SmolVLM."""
    axes = ("sample", "site", "patch", "rank")
    ids = random.zipf(1.3, (1000, 30, 64, 5)) % 49_280
    words = np.array([f" word{number}" for number in range(49_280)], dtype=object)
    arrays = {"token_id": ids, "probability": random.random(ids.shape, np.float32), "word": words[ids]}
    patch = np.tile(np.arange(64), (1000, 1))
    places = {"row": patch // 8, "column": patch % 8} | dict.fromkeys(
        ("image", "frame", "tile", "overview"), 0 * patch
    )
    places |= {
        edge: (patch * random.random((1000, 1))).astype(np.float32) for edge in ("x0", "y0", "x1", "y1")
    }
    coords = {name: (("sample", "patch"), values) for name, values in places.items()}
    coords |= {"sample": names(1000), "site": sites(30)}
    return vl.Result(
        "lens", xr.Dataset({name: (axes, x) for name, x in arrays.items()}, coords), "probability"
    )


for make in (activations, lens):
    result = make()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result.save(folder)
        seconds = time.perf_counter() - start
        sizes = ", ".join(
            f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in Path(folder).iterdir()
        )
    print(
        f"{make.__name__}: {result.dataset.nbytes / 1e6:.1f} MB in memory, saved in {seconds:.2f} s as {sizes}"
    )
