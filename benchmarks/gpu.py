"""`make gpu`: the device tests and the benchmarks on a CUDA machine, within ten minutes and with no download.

python benchmarks/gpu.py            on as many of Gemma 3 27B's layers as the first GPU holds, with random weights
python benchmarks/gpu.py --small    the same steps on the CPU with a tiny model, to check this script

All that the steps print is also written to out/gpu.txt. It fails if a step fails or runs out of time.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 590  # for all the steps
# In bytes: the unembedding with the whole vision tower, a language layer, and what a run may take beside them.
FIXED = 3.7e9
LAYER = 0.83e9
SPARE = 20e9
LEAST_SPARE = 9e9
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NDIF_HOST": "http://127.0.0.1:9"}
TESTS = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/model/test_devices.py", "-k"]


def layers_within(free):
    """How many layers to build in that many bytes, and the bytes that they leave."""
    layers = min(max(int((free - FIXED - SPARE) // LAYER), 2), 62)
    return layers, free - FIXED - layers * LAYER


def gpu_steps():
    """Python's arguments for each step, by its name."""
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"make gpu needs a CUDA device, and torch {torch.__version__} finds none. Check nvidia-smi, and that this "
            "is a CUDA build of torch. To try the steps on the CPU, run: python benchmarks/gpu.py --small"
        )
    layers, spare = layers_within(torch.cuda.mem_get_info()[0] - 1e9)  # less each step's own CUDA context
    if spare < LEAST_SPARE:
        sys.exit(
            f"make gpu needs 16 GB free on {torch.cuda.get_device_name()}. End other jobs, or use a larger GPU."
        )
    rehearsal = ["benchmarks/rehearsal.py", "--device", "cuda", "--cap", str(spare)]
    return {
        f"The CPU's numbers on {torch.cuda.get_device_name()}": [*TESTS, "real_gpu and not mps"],
        "Speed": ["benchmarks/throughput.py", "--device", "cuda", "--layers", str(layers)],
        "Memory": [*rehearsal, "--layers", str(layers)],
        "A Jacobian, on two layers": [*rehearsal, "jacobian"],
    }


def small_steps():
    return {
        "The CPU's numbers on a stand-in": [*TESTS, "on_stand_ins and mps and cache"],
        "Speed": ["benchmarks/throughput.py", "--tiny", "--batches", "1"],
        "Memory": ["benchmarks/rehearsal.py", "--tiny"],
        "A Jacobian": ["benchmarks/rehearsal.py", "--tiny", "jacobian"],
    }


def run_step(arguments, seconds, say):
    """What went wrong, or None."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    deadline = time.monotonic() + seconds
    with subprocess.Popen([sys.executable, "-u", *arguments], env=os.environ | OFFLINE, **options) as step:
        timer = threading.Timer(seconds, step.kill)
        timer.start()
        try:
            for line in step.stdout:
                say(line.rstrip())
        finally:
            timer.cancel()
    if step.returncode and time.monotonic() >= deadline:
        return "ran out of time"
    return f"failed with status {step.returncode}" if step.returncode else None


def run_steps(steps, seconds, out):
    """The problems, by step."""
    deadline = time.monotonic() + seconds
    problems = {}
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as file:

        def say(line):
            for stream in (sys.stdout, file):
                print(line, file=stream, flush=True)

        for name, arguments in steps.items():
            say(f"\n## {name}\n")
            start = time.monotonic()
            if problem := run_step(arguments, max(deadline - start, 0), say):
                problems[name] = problem
            say(f"\nThis step {problem or 'passed'}, after {time.monotonic() - start:.0f} s.")
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the steps together")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "gpu.txt")
    chosen = parser.parse_args()
    found = run_steps(small_steps() if chosen.small else gpu_steps(), chosen.seconds, chosen.out)
    if found:
        sys.exit("\n".join(f"{name}: {problem}." for name, problem in found.items()))
    print(f"\nEvery step passed. The figures are in {chosen.out}.")
