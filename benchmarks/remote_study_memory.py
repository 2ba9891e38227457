"""The most bytes of tensors that a remote study's jobs hold, beside what its dry run plans.

    python benchmarks/remote_study_memory.py

The jobs run in this process, on random Gemma 3 models in bfloat16. Each case stresses another term of the plan.
Only the first few items are searched, since `search.py` measures the search itself.
Exits with 1 if a job holds more than was planned.
"""

import sys
import tempfile
import warnings
import weakref

import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vlm_lens as vl
from vlm_lens.concepts.search import budget
from vlm_lens.concepts.search.on_server import fit_and_search
from vlm_lens.remote import client
from vlm_lens.stats.search import search

# Width, vocabulary and fitting photos, of 256 tokens each.
CASES = {"many patches": (256, 512, 120), "large vocabulary": (256, 100_000, 2), "wide": (1024, 4096, 2)}
OPTIONS = {**vl.preset("gemma3-27b").options, "sites": "blocks.1.hook_visual", "rank": 16, "draws": 20}


class Peak(TorchDispatchMode):
    """Of the storages that are made within it. A library's own workspace isn't seen."""

    def __init__(self):
        super().__init__()
        self.held = 0
        self.most = 0
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.update(storages((args, kwargs)))
        for storage in storages(result):
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.most = max(self.most, self.held)


def storages(values):
    dense = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return [x.untyped_storage() for x in dense]


def search_a_few(features, rows, *labels, **options):
    return search(features, rows[:4], *labels, **options)


def gemma(width, vocabulary):
    small, processor = vl.testing.tiny("gemma3")
    config = small.config
    config.text_config.update({"hidden_size": width, "vocab_size": vocabulary})
    config.vision_config.image_size = 64
    config.mm_tokens_per_image = 256
    model = hf.Gemma3ForConditionalGeneration(config).bfloat16()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    images = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = hf.Gemma3Processor(images, processor.tokenizer, processor.chat_template, 256)
    return vl.wrap(model, processor, remote="local")


def measure(width, vocabulary, photos):
    """Each stage of the plan, with its job's peak."""
    peaks = []
    run_here = client.run_here

    def watched(*arguments):
        with Peak() as peak:
            reply = run_here(*arguments)
        peaks.append(peak.most)
        return reply

    model = gemma(width, vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        data = vl.data.coco_panoptic(vl.testing.write_coco(f"{folder}/coco", fit=photos, heldout=2))
        stages = vl.dry_run.dissect(model, data, **OPTIONS).stages
        client.run_here = watched
        vl.dissect(model, data, f"{folder}/study", progress=False, **OPTIONS)
        client.run_here = run_here
    return list(zip(stages, peaks, strict=True))[1:]


def main():
    warnings.simplefilter("ignore")
    budget.SEARCH_BYTES = 2**24  # or it would hide the other terms
    fit_and_search.search = search_a_few
    shares = []
    for name, sizes in CASES.items():
        for stage, peak in measure(*sizes):
            shares.append(peak / stage.memory)
            print(f"{name}, {stage.name}: {peak / 1e6:.0f} MB, {shares[-1]:.2f} of the plan", flush=True)
    return max(shares) > 1


if __name__ == "__main__":
    sys.exit(main())
