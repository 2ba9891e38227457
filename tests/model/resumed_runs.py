"""A probe and a sweep that can be killed or launched in several processes: `python resumed_runs.py FOLDER [CALLS]`."""

import os
import signal
import sys
from pathlib import Path

import vlm_lens as vl

SITE = "blocks.1.hook_visual"
# Some photos come again, under one name and under none, and far enough apart to fall in different shares.
SAMPLES = [
    vl.Sample(vl.testing.photo(seed=i % 7), "Who?", id="same" if i % 4 == 0 else None) for i in range(10)
]


def count():
    """Notes a call in a file, which a run's key can't see, and dies at the call that the environment names."""
    if log := os.environ.get("CALLS_LOG"):
        with Path(log).open("a") as file:
            file.write(".")
        if Path(log).stat().st_size == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        if Path(log).stat().st_size == int(os.environ.get("STOP_AT", 0)):
            raise KeyboardInterrupt


def norm(x, ctx):
    count()
    return x.norm(dim=-1).mean()


def halve(x, ctx):
    count()
    return x / 2


def probe(model, data=SAMPLES, **options):
    probes = {
        "mean": vl.probe(SITE)(norm),
        "each": vl.probes.Fourier(reduce="none"),
        "pca": vl.probes.PCA(SITE, max_tokens=20),
    }
    return model.probe(data, probes, **{"progress": False, **options})


def sweep(model, data=SAMPLES, **options):
    return model.sweep(data, vl.edit(SITE)(halve), **{"answer": "Yes", "progress": False, **options})


if __name__ == "__main__":
    tiny = vl.wrap(*vl.testing.tiny("llava"))
    for run in sys.argv[2:]:
        {"probe": probe, "sweep": sweep}[run](tiny, out=Path(sys.argv[1]) / run)
