"""Time and peak memory of one analysis, for every contender in turn."""

import ctypes
import gc
import re
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from cases import ANALYSES, OURS

import vlm_lens as vl


@contextmanager
def tiny_checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        for part in vl.testing.tiny("idefics3"):
            part.save_pretrained(folder)
        yield folder


def network(model):
    """The transformers model inside whatever a contender loads."""
    if isinstance(model, tuple):
        return model[0]
    return model.original_model if isinstance(model, torch.nn.Module) else model._module


class Models:
    """Loads each contender's model once. Equal weights share memory, so that all of them fit at once."""

    def __init__(self, name, device):
        self.name, self.device, self.loaded, self.weights = name, device, {}, {}

    def __getitem__(self, contender):
        if contender.load not in self.loaded:
            model = self.loaded[contender.load] = contender.load(self.name, self.device)
            for weight in network(model).parameters():
                first = self.weights.setdefault((weight.shape, weight.detach().sum().item()), weight.data)
                if torch.equal(first, weight):
                    weight.data = first
        return self.loaded[contender.load]


def laps(work, model, device):
    """The seconds that `work` takes, split at every block of the model. A GPU runs ahead, so there it is one lap."""
    marks, on_gpu = [], device == "cuda"

    def mark():
        if on_gpu:
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    linear = torch.nn.functional.linear
    named = [] if on_gpu else network(model).named_modules()
    last = {id(module.weight) for name, module in named if name.endswith((".fc2", ".down_proj"))}

    def marked(
        x, weight, bias=None
    ):  # not a hook, which would spare us the work of keeping the tower's output
        if id(weight) in last:
            mark()
        return linear(x, weight, bias)

    gc.collect()
    with patch("torch.nn.functional.linear", marked):
        mark()
        work()
        mark()
    return np.diff(marks)


def peak(work, device):
    """The answer, and how many megabytes memory rose above where it started."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed by an earlier case would hide this one's
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    return work(), _status("VmHWM") - before


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def times(analysis, models, photos, rounds):
    """Seconds for one photo: the sum of each lap's best, since a shared machine disturbs every whole round."""
    names = list(analysis.contenders)
    loaded, found = {name: models[analysis.contenders[name]] for name in names}, {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            work = partial(analysis.run, name, loaded[name], photos[:1])
            found[name].append(laps(work, loaded[name], models.device))
    return {
        name: {
            "seconds": round(float(np.min(own, 0).sum()), 3),
            "rounds": np.sum(own, 1).round(3).tolist(),
            "laps": len(own[0]),
        }
        for name, own in found.items()
    }


def memories(analysis, models, photos):
    """On several photos, so that anything held from one to the next counts. Their answers are compared too."""
    answers, found = {}, {}
    for name, contender in analysis.contenders.items():
        answers[name], rise = peak(partial(analysis.run, name, models[contender], photos), models.device)
        gap = analysis.gap(answers[OURS], answers[name])
        found[name] = {"megabytes": round(rise, 1), "gap": gap, "lines": contender.lines}
    return found


def measure(what, names, model, device, rounds, count):
    """Yields each analysis's name and figures. With `model` None, a tiny random one stands in."""
    photos = [sample.images for sample in vl.data.example_photos()]
    with tiny_checkpoint() as folder:
        tiny = Models(folder, device)
        models = Models(model, device) if model else tiny
        for name in names:
            analysis = ANALYSES[name]
            for who, contender in analysis.contenders.items():  # imports and first calls
                analysis.run(who, tiny[contender], photos[:1])
            if what == "time":
                yield name, times(analysis, models, photos, rounds)
            else:
                yield name, memories(analysis, models, photos[:count])
