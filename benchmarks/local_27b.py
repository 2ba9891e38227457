"""The plans for a local study of Gemma 3 27B at the preset's sites and numbers of photos. Nothing is run or fetched.

python benchmarks/local_27b.py
"""

import tempfile

import vlm_lens as vl
from vlm_lens.testing.large import write_gemma3_27b

preset = vl.preset("gemma3-27b")
with tempfile.TemporaryDirectory() as folder:
    model = vl.dry_run.weightless(write_gemma3_27b(folder))
print("With the preset's transports:", vl.dry_run.dissect(model, preset, **preset.options), sep="\n")
print("\nWith the default ones:", vl.dry_run.dissect(model, preset, sites=preset.options["sites"]), sep="\n")
