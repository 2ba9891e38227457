"""The exact search against its bare matrix product, against sorting every item, and as photos grow.

    python benchmarks/search.py [narrow] [wide] [growth] [torch] [pool] [huge] [--inputs FILE]

FILE is a safetensors file with `features`, `unembedding`, `labelled` and `area`. It replaces the made-up
inputs of the `narrow`, `torch` and `pool` cases. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import ctypes
import functools
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from safetensors.torch import load_file

from vlm_lens.stats.search import best_detectors, search
from vlm_lens.stats.search_counts import add_counts
from vlm_lens.stats.search_pool import choose_pool, pool_detectors, pool_histograms, pool_moments

CONCEPTS, PATCHES, PIXELS, LATENT = 133, 64, 4800, 192
MIB = 2**20


def make_inputs(photos, vocab, d):
    """Like COCO through a small model: a few concepts a photo, most of them rare, and a weak signal.

    Patches of a photo resemble each other, and features and items both have a decaying spectrum and
    a large mean. Easier inputs, with one clear winner a concept, would flatter the pruning.
    """
    torch.manual_seed(0)
    basis = torch.randn(LATENT, d) * torch.arange(1, LATENT + 1)[:, None] ** -0.35
    meaning, centre = torch.randn(CONCEPTS, LATENT), torch.randn(LATENT)
    unembedding = (torch.randn(vocab, LATENT) + torch.randn(LATENT)) @ basis + torch.randn(vocab, d)
    frequency = 1 / torch.arange(3.0, CONCEPTS + 3)
    features, labelled = torch.empty(photos, PATCHES, d), []
    for photo in features:
        present = torch.multinomial(frequency, 7)
        # Smooth random fields: at each of 32 by 32 places, the highest one gives the concept.
        fields = torch.nn.functional.interpolate(torch.randn(1, 8, 4, 4), size=32, mode="bicubic")[0]
        winner = (fields + 0.7 * torch.randn(8, 1, 1)).argmax(0).view(8, 4, 8, 4).transpose(1, 2)
        share = torch.zeros(PATCHES, CONCEPTS)
        share[:, present] = torch.nn.functional.one_hot(winner.reshape(PATCHES, 16), 8).float().mean(1)[:, :7]
        latent = centre + share @ meaning + 0.5 * torch.randn(LATENT) + 0.7 * torch.randn(PATCHES, LATENT)
        photo.copy_(latent @ basis + 0.3 * torch.randn(PATCHES, d))
        labelled.append((share * PIXELS).to_sparse())
    area = torch.full((photos * PATCHES,), PIXELS)
    return features.flatten(0, 1), unembedding, torch.cat(labelled).coalesce(), area


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def bare_product(features, unembedding, out):
    for rows in unembedding.split(1024):
        for block in features.split(2048):
            torch.mm(rows, block.T, out=out[: len(rows) * len(block)].view(len(rows), -1))


def sort_plainly(features, unembedding, labelled, area):
    """The obvious search: sort each item, take running sums, and cut between unequal scores."""
    total = labelled.sum(0)
    for scores in unembedding @ features.T:
        scores, order = scores.sort(descending=True)
        hit = labelled[order].cumsum(0)
        iou = hit / (area[order].cumsum(0)[:, None] + total - hit)
        iou[:-1][scores[:-1] == scores[1:]] = 0
        iou.max(0)


def sort_tuned(features, unembedding, labelled, area):
    """The same on a transposed table, in place."""
    total = labelled.sum(1, keepdim=True)
    for scores in unembedding @ features.T:
        scores, order = scores.sort(descending=True)
        hit = labelled.index_select(1, order).cumsum_(1)
        iou = hit.div_((area[order].cumsum(0) - hit).add_(total))
        iou[:, (scores[:-1] == scores[1:]).nonzero()[:, 0]] = 0
        iou.amax(1)


def report(name, value, *, most=None, least=None):
    met = (most is None or value <= most) and (least is None or value >= least)
    target = f"at most {most}" if most else f"at least {least}" if least else "no target"
    print(f"  {name:<46}{value:8.2f}   {target}{'' if met else ': MISSED'}", flush=True)
    return met


def speed(inputs, most, find=best_detectors, against_sorting=False):
    features, unembedding, labelled, area = inputs
    print(f"{len(features):,} patches, {len(unembedding):,} items, width {features.shape[1]:,}")
    find(features, unembedding[:8], labelled, area)  # compiles the loops
    products, out = [], torch.empty(1024 * 2048)

    def time_product(items):
        """After each chunk of the search, so that a machine whose speed drifts slows both alike."""
        products.append(seconds(bare_product, features, unembedding[:items], out))

    taken = seconds(find, *inputs, progress=time_product) - (product := sum(products))
    report("seconds", taken)
    met = report("times the bare product", taken / product, most=most)
    if not against_sorting:
        return met
    dense = labelled.to_dense().double()  # float32 can't count this many pixels
    few, scale = unembedding[:96], len(unembedding) / 96 / taken
    plain = seconds(sort_plainly, features, few, dense, area) * scale
    tuned = seconds(sort_tuned, features, few, dense.T.contiguous(), area) * scale
    met &= report("times faster than sorting, timed on 96 items", plain, least=50)
    report("times faster than tuned sorting", tuned)
    return met


def pool_quality(features, unembedding, labelled, area):
    print("The pool search against the exact one")
    pool = choose_pool(pool_moments(features, labelled, area), unembedding)
    batches = zip(features.split(512), labelled.to_dense().split(512), area.split(512), strict=True)
    histograms = functools.reduce(add_counts, (pool_histograms(x, pool, *labels) for x, *labels in batches))
    exact = best_detectors(features, unembedding, labelled, area)
    return report(
        "share of the mean fitting IoU", pool_detectors(pool, histograms).iou.nanmean() / exact.iou.nanmean()
    )


def time_and_memory(photos, vocab, d, memory):
    """Seconds, and the most that the process grew by, in MiB."""
    inputs = make_inputs(photos, vocab, d)
    best_detectors(*make_inputs(4, 64, d))
    with contextlib.suppress(AttributeError):  # glibc keeps freed memory, which the search could reuse unseen
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    taken = seconds(best_detectors, *inputs, memory=memory * MIB)
    done.set()
    return taken, (max(sizes) - sizes[0]) / MIB


def in_fresh_process(*arguments):
    """Memory freed by an earlier case would hide this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_and_memory, *arguments).result()


def growth():
    print("200 and 2,000 photos, 8,192 items, width 576, memory 256 MiB")
    (short, small), (long, large) = (in_fresh_process(photos, 8192, 576, 256) for photos in (200, 2000))
    met = [report("times as long", long / short, most=11), report("MiB for 200", small, most=256)]
    return all([*met, report("MiB for 2,000", large, most=256)])


def huge():
    print("1,280,000 patches, 512 items, width 64, memory 768 MiB")
    return report("MiB", in_fresh_process(20_000, 512, 64, 768)[1], most=768)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["narrow", "wide", "growth"])
    parser.add_argument("--inputs")
    options = parser.parse_args()

    def narrow():
        if options.inputs is None:
            return make_inputs(200, 49_280, 576)
        tensors = load_file(options.inputs)
        return (
            tensors["features"].float(),
            tensors["unembedding"].float(),
            tensors["labelled"],
            tensors["area"],
        )

    cases = {
        "narrow": lambda: speed(narrow(), most=2, against_sorting=True),
        "wide": lambda: speed(make_inputs(100, 16_384, 5376), most=1.3),
        "torch": lambda: speed(narrow(), most=None, find=search),
        "pool": lambda: pool_quality(*narrow()),
        "growth": growth,
        "huge": huge,
    }
    if unknown := set(options.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(cases)}")
    print(f"{torch.get_num_threads()} threads")
    met = [cases[case]() for case in options.cases]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
