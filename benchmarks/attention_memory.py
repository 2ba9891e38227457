"""Peak memory of attention mass on a long prompt, beside plain generation and `output_attentions=True` (Linux).

python benchmarks/attention_memory.py [--tokens 4000] [--layers 3]

SmolVLM is cut to its first layers, since all 30 would need 17 GB under `output_attentions=True`.
"""

import argparse
import ctypes
import re
from pathlib import Path

import torch

import vlm_lens as vl

REPLY = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def peak(work):
    """The result, and how far resident memory rose above where it started."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed by an earlier case would hide this one's
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    with torch.no_grad():
        result = work()
    return result, megabytes("VmHWM") - before


def main(tokens, layers):
    whole = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", device_map="cpu")
    hf_model = whole.hf_model
    del hf_model.model.text_model.layers[layers:]
    hf_model.config.text_config.num_hidden_layers = layers
    model = vl.wrap(hf_model, whole.processor, untiled=True)
    model.reuse = False  # or the warm-up would spare attention mass the tower
    photo = vl.data.example_photos()[0].images
    prompt = "Look" + " again" * (tokens - model.prepare(photo, "Look").shape[1])
    batch = model.prepare(photo, prompt)

    def attention_mass(prompt):
        return model.probe(photo, vl.probes.AttentionMass(), prompt, generate=REPLY, progress=False)

    attention_mass("Look")  # reads the weights in
    _, plain = peak(lambda: hf_model.generate(**batch.inputs, **REPLY))
    results, ours = peak(lambda: attention_mass(prompt))
    hf_model.model.text_model.set_attn_implementation("eager")
    options = {"output_attentions": True, "return_dict_in_generate": True}
    output, eager = peak(lambda: hf_model.generate(**batch.inputs, **REPLY, **options))

    image = torch.stack(
        [weights[0, :, -1, batch.mask("image")[0]].sum(-1).mean() for weights in output.attentions[0]]
    )
    gap = abs(results["attention_mass"]["by_step"].sel(step=0, segment="image") - image.numpy()).max()
    print(
        f"{batch.shape[1]} tokens, {layers} layers. One layer's matrix: {output.attentions[0][0].nbytes / 1e6:.0f} MB."
    )
    for name, rise in {
        "plain generation": plain,
        "attention mass": ours,
        "output_attentions=True": eager,
    }.items():
        print(f"{name:24}{rise:7.0f} MB{rise / plain:7.2f} x")
    print(f"The two differ in the image's mass by {float(gap):.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--layers", type=int, default=3)
    main(**vars(parser.parse_args()))
