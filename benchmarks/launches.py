"""How much work probes would give a GPU's queue, counted on the CPU so that no machine's speed matters.

    python benchmarks/launches.py

A launch is a torch call that writes to memory which descends from the weights. A stall is a call for which the host
needs a value from that memory. The model is a narrow Gemma 3 with the 62 layers of the 27B one.
"""

import copy
import warnings
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import vlm_lens as vl

LAYERS = 62
BATCH = 8
PROMPT = "What is in this photo, and where?"
REPLY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
NEED_VALUES = {
    "item",
    "tolist",
    "numpy",
    "nonzero",
    "unique",
    "bincount",
    "equal",
    "allclose",
    "masked_select",
}
CONVERSIONS = {"__bool__", "__int__", "__float__", "__index__"}


def tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def is_marked(x):
    if torch._C._functorch.is_batchedtensor(x):  # transformers builds masks under vmap
        return False
    return hasattr(x.untyped_storage(), "on_device")


class Queue(TorchFunctionMode):
    """Marks storages, so that a view costs nothing and a change in place is a launch."""

    def __init__(self, model):
        super().__init__()
        self.counts = Counter()
        for weight in (*model.parameters(), *model.buffers()):
            weight.untyped_storage().on_device = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        result = function(*args, **(kwargs or {}))
        if not any(map(is_marked, tensors(args, kwargs))):
            return result
        if name == "cpu" or (name == "to" and "cpu" in [a for a in args if isinstance(a, str)]):
            self.counts["stalls"] += 1
            return result.clone()
        masks = [x for x in tensors(args[1]) if x.dtype == torch.bool] if name == "__getitem__" else []
        self.counts["stalls"] += name in NEED_VALUES | CONVERSIONS or any(map(is_marked, masks))
        fresh = [x for x in tensors(result) if not is_marked(x)]
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        self.counts["launches"] += bool(fresh) or in_place
        for x in fresh:
            if not torch._C._functorch.is_batchedtensor(x):
                x.untyped_storage().on_device = True
        return result


def deep_model(layers):
    shallow, processor = vl.testing.tiny("gemma3")
    config = copy.deepcopy(shallow.config)
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    config.text_config.update({"num_hidden_layers": layers, "layer_types": (kinds * layers)[:layers]})
    deep = type(shallow)(config).eval()
    deep.model.multi_modal_projector = shallow.model.multi_modal_projector  # a new one is all zeros
    return vl.wrap(deep, processor)


def measure(layers=LAYERS):
    """For each job, its launches over the plain model's, and the stalls that it adds to a batch."""
    model = deep_model(layers)
    model.reuse = False
    photos = [vl.testing.photo(48, 40, seed=seed) for seed in range(2 * BATCH)]
    inputs = model.prepare_batch(photos[:BATCH], PROMPT).inputs

    def count(function, *args, **kwargs):
        with torch.no_grad(), Queue(model.hf_model) as queue:
            function(*args, **kwargs)
        return queue.counts

    def second_batch(probes, **options):
        """What a run pays once, such as drawing up its results, cancels out."""
        options.update(prompt=PROMPT, batch_size=BATCH, progress=False)
        model.probe(photos[:1], probes, **options)
        return count(model.probe, photos, probes, **options) - count(
            model.probe, photos[:BATCH], probes, **options
        )

    jobs = {
        "CKA, Fourier and PCA": (
            second_batch([vl.probes.CKA(), vl.probes.Fourier(), vl.probes.PCA()]),
            count(model.hf_model, **inputs, use_cache=False, logits_to_keep=1),
        ),
        "Attention mass": (
            second_batch(vl.probes.AttentionMass(), generate=REPLY),
            count(model.hf_model.generate, **inputs, **REPLY),
        ),
    }
    return {
        job: (ours["launches"] / plain["launches"], ours["stalls"] - plain["stalls"])
        for job, (ours, plain) in jobs.items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for job, (launches, stalls) in measure().items():
        print(f"{job}: {launches:.2f} times the model's own launches, and {stalls} more stalls a batch")
