"""Seconds a photo with Gemma 3 27B's sizes and random weights: the plain model, and the same under probes.

python benchmarks/throughput.py --device cuda --layers 62
python benchmarks/throughput.py --tiny                       a quick check of the benchmark itself

The plain model gets batches that are ready on the device. The probes' times include preparing the photos.
"""

import argparse
import time
import warnings

import torch

import vlm_lens as vl
from vlm_lens.testing.large import gemma3_27b, with_random_weights

BATCH = 8


def seconds(work, device):
    """The better of two runs, since the first also chooses kernels."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def main(options):
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    if options.tiny:
        hf_model, processor = vl.testing.tiny("gemma3")
    else:
        config, processor = gemma3_27b(options.layers)
        hf_model = with_random_weights(config, options.device)
    model = vl.wrap(hf_model.to(options.device), processor)
    model.reuse = False
    photos = [vl.testing.photo(640, 480, seed=seed) for seed in range(options.batches * BATCH)]
    batches = [model.prepare_batch(photos[at : at + BATCH]) for at in range(0, len(photos), BATCH)]

    def plain():
        for batch in batches:
            hf_model(**batch.inputs, logits_to_keep=1, use_cache=False)

    def probing(*probes):
        return lambda: model.probe(photos, list(probes), batch_size=BATCH, progress=False)

    jobs = {
        "The plain model": plain,
        "CKA, Fourier and PCA": probing(vl.probes.CKA(), vl.probes.Fourier(), vl.probes.PCA()),
        "Lens": probing(vl.probes.Lens()),
    }
    times = {name: seconds(work, options.device) / len(photos) for name, work in jobs.items()}
    print(f"{model}\n\n| Job | Seconds a photo | Over the plain model |\n|---|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {taken:.3f} | {taken / times['The plain model']:.2f} |")
    print(f"\nEach call reads the weights once, in {seconds(lambda: model.identity, options.device):.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=4, help=f"of {BATCH} photos")
    parser.add_argument("--tiny", action="store_true")
    main(parser.parse_args())
