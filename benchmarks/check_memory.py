"""The peak memory of `vlm-lens check`, check by check, beside that of a plain forward pass (Linux).

python benchmarks/check_memory.py [MODEL]

The figures are the whole process's resident memory, with the weights and the libraries.
"""

import sys

import torch
from peaks import resident_peak

import vlm_lens as vl
from vlm_lens.testing.checks import PROMPT, SIZE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def report(name):
    print(f"{resident_peak() / 1e9:5.2f} GB  {name}", flush=True)


model = vl.load(sys.argv[1] if len(sys.argv) > 1 else SMOLVLM, device_map="cpu")
report("loading")
with torch.no_grad():
    model.hf_model(**model.prepare(vl.testing.photo(*SIZE), PROMPT).inputs)
report("a forward pass, without this library")
vl.testing.check(model, show=report, progress=False)
