"""Gemma 3 27B at its real width, vocabulary and 896-pixel input, on a few layers of random weights (Linux).

python benchmarks/rehearsal.py                                  on the CPU; "jacobian" runs only if it is named
python benchmarks/rehearsal.py lens fit                         only these
python benchmarks/rehearsal.py --device cuda --layers 62        the whole model, on a GPU
python tests/ndif/serve.py python benchmarks/rehearsal.py --remote trusted      on the test server
python benchmarks/rehearsal.py --tiny                           a quick check of the rehearsal itself

It prints each stage's peak memory beside the weights, and what a dry run planned. A stage fails if it needs more
than --cap. Nothing is downloaded. On a CPU, large matrix products are cut short unless --whole-products is given,
so the memory is real and the seconds are not.
"""

import argparse
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack
from pathlib import Path

os.environ.setdefault("NDIF_HOST", "http://127.0.0.1:9")  # nnsight's default is the public service
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from peaks import DeviceMemory, ProcessMemory, ServerMemory
from rehearsal_stages import NEED_GRADIENTS, STAGES, Materials

import vlm_lens as vl
from vlm_lens.model.footprint import weight_bytes
from vlm_lens.testing.large import gemma3_27b, with_random_weights

SHORT_PRODUCTS = Path(__file__).parents[1] / "tests" / "ndif" / "short_products.py"
TOWER_LAYERS = 27


def build(options):
    if options.tiny:
        hf_model, processor = vl.testing.tiny("gemma3")
        return hf_model.to(options.device), processor
    config, processor = gemma3_27b(options.layers, min(options.layers, TOWER_LAYERS))
    return with_random_weights(config, options.device), processor


def local_model(options, stack):
    model = vl.wrap(*build(options))
    if options.device != "cpu":
        return model, DeviceMemory(options.cap)
    if not options.whole_products:
        stack.enter_context(runpy.run_path(str(SHORT_PRODUCTS))["shorten_products"]())
    return model, ProcessMemory(options.cap)


def served_model(options):
    folder = Path(os.environ["NDIF_TEST_FOLDER"]) / "rehearsal"
    hf_model, processor = build(options)
    settings = {"serve_in_bfloat16": True, "serve_within_bytes": int(options.cap)}
    hf_model.config.update({**settings, "serve_short_products": not options.whole_products})
    hf_model.save_pretrained(folder)
    processor.save_pretrained(folder)
    del hf_model
    remote = vl.Remote(sandbox=options.remote == "sandbox", server_bytes=int(options.cap))
    model = vl.load(folder, remote=remote)
    model.run_with_cache(model.prepare(prompt="Load."), "blocks.0.hook_resid_pre", logits_to_keep=1)
    return model, ServerMemory()


def rehearse(stage, materials, memory):
    """A row's cells: the planned bytes, the measured ones and the seconds."""
    run, plan = stage(materials)
    start = time.perf_counter()
    peak = memory.peak(run)
    seconds = time.perf_counter() - start
    materials.model.forget()
    planned = f"{plan().total.memory / 1e9:.2f}" if plan else ""
    return [planned, f"{peak / 1e9:.2f}", f"{seconds:.0f}"]


def main(options):
    warnings.simplefilter("ignore")
    failed = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, memory = served_model(options) if options.remote else local_model(options, stack)
        materials = Materials(model, folder, options.photos)
        print(f"{model}\nThe weights take {weight_bytes(model.hf_model) / 1e9:.2f} GB.\n")
        print("| Stage | Planned GB | Peak GB | Seconds |\n|---|---|---|---|", flush=True)
        for name in options.stages:
            try:
                cells = rehearse(STAGES[name], materials, memory)
            except Exception:  # the other stages still have something to say
                traceback.print_exc()
                failed.append(name)
                cells = ["", "failed", ""]
            print(f"| {' | '.join([name, *cells])} |", flush=True)
    if failed:
        sys.exit(f"These stages failed: {', '.join(failed)}.")


def default_stages(options):
    left_out = {"jacobian"}  # 5,376 backward passes, which take a GPU and few layers
    if options.remote:
        left_out.add("check")
    if options.remote == "sandbox":
        left_out |= NEED_GRADIENTS
    return [name for name in STAGES if name not in left_out]


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=", ".join(STAGES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--layers", type=int, default=2, help="of the language model, and of the tower up to 27"
    )
    parser.add_argument("--photos", type=int, default=2)
    parser.add_argument(
        "--cap", type=float, default=8.8e9, help="bytes beside the weights; NDIF's by default"
    )
    parser.add_argument("--remote", choices=["trusted", "sandbox"])
    parser.add_argument("--whole-products", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)!r}")
    if options.layers < 2 or options.photos < 2:
        parser.error("a fit needs at least 2 layers and 2 photos")
    if options.remote and "NDIF_TEST_FOLDER" not in os.environ:
        parser.error("--remote needs the test server: run it through tests/ndif/serve.py")
    options.stages = options.stages or default_stages(options)
    return options


if __name__ == "__main__":
    main(parse())
