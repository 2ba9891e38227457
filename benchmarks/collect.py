"""What `model.collect` costs in time, memory and disk. Use an idle Linux machine.

python benchmarks/collect.py [time] [memory] [--photos 6] [--rounds 2] [--device cpu]

time     on SmolVLM, beside the processor and a bare forward pass that stops at the same layer; and the files' size
memory   the peak of a process that collects 100 or 1,000 photos, and of one that then reads them in shuffled batches.
         The model is random and shallow, with SmolVLM's width, so that a photo takes milliseconds.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import vlm_lens as vl

SITES = "blocks.*.hook_resid_post"


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def size_ratio(stored):
    files = sum(path.stat().st_size for path in stored.path.rglob("*") if path.is_file())
    return files / sum(array.nbytes for array in stored.values())


def timed(work):
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def measure_time(count, rounds, device, folder):
    model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True, device_map=device)
    last = model.hf_model.get_submodule(model.sites.select(SITES)[-1].module)
    photos = [vl.testing.photo(640, 480, seed) for seed in range(count)]

    @torch.no_grad()
    def forward(some=photos):
        with last.register_forward_hook(stop):
            for photo in some:
                messages = [
                    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
                ]
                text = model.processor.apply_chat_template(messages, add_generation_prompt=True)
                inputs = model.processor(
                    text=text, images=[photo], return_tensors="pt", do_image_splitting=False
                )
                with contextlib.suppress(Stop):
                    model.hf_model(**inputs.to(device), use_cache=False)
        if device != "cpu":
            torch.accelerator.synchronize()

    def collect(name, sites=SITES, some=photos, **options):
        model.forget()  # or the tower's output would be reused
        return model.collect(some, sites, folder / name, prompt="What?", progress=False, **options)

    forward(photos[:1])
    one = collect("one", "blocks.15.hook_resid_post", photos[:2], tokens="image")
    bare = []
    ours = []
    for number in range(rounds):
        bare.append(timed(forward)[0])
        seconds, stored = timed(lambda number=number: collect(str(number)))
        ours.append(seconds)
    print(
        f"Time: {min(ours) / min(bare):.3f}x the forward pass ({min(ours):.1f} s against {min(bare):.1f} s)"
    )
    print(
        f"Files: {size_ratio(stored):.3f}x with all layers; {size_ratio(one):.3f}x with one site of two photos"
    )


def wide_model():
    tiny, processor = vl.testing.tiny("llava")
    tiny.config.text_config.hidden_size = 576
    return vl.wrap(type(tiny)(tiny.config).eval(), processor)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def collect_alone(count, folder):
    """Run in a process of its own, so that the peak is this run's."""
    model = wide_model()

    def collect(name, sites, **options):
        photos = (vl.testing.photo(seed=seed) for seed in range(count))
        return model.collect(photos, sites, folder / name, batch_size=8, progress=False, **options)

    stored = collect("tokens", SITES)
    found = {"peak": peak_megabytes(), "size": sum(array.nbytes for array in stored.values()) / 1e6}
    seconds, rows = timed(lambda: sum(len(batch) for batch in stored.batches(stored.sites[0])))
    found |= {"reading": peak_megabytes(), "rows": rows / seconds}
    found["pooled"] = size_ratio(collect("pooled", stored.sites[0], pool="mean"))
    print(json.dumps(found))


def measure_memory(folder):
    for count in (100, 1000):
        command = [sys.executable, __file__, "--alone", str(count), "--folder", str(folder / str(count))]
        found = json.loads(
            subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
        )
        print(
            f"{count} photos, {found['size']:.0f} MB of activations: peak {found['peak']:.0f} MB; "
            f"{found['reading']:.0f} MB with shuffled batches, at {found['rows']:,.0f} rows a second; "
            f"files of one pooled site {found['pooled']:.3f}x"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--photos", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.alone:
        collect_alone(arguments.alone, arguments.folder)
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        if "memory" in arguments.parts:  # first, since a child starts with its parent's peak
            measure_memory(Path(scratch))
        if "time" in arguments.parts:
            measure_time(arguments.photos, arguments.rounds, arguments.device, Path(scratch))
