"""What knowing the model costs on SmolVLM, in processor time on one core.

python benchmarks/identity.py
"""

import statistics
import time

import torch

import vlm_lens as vl

torch.set_num_threads(1)
torch.set_grad_enabled(False)
model = vl.load("HuggingFaceTB/SmolVLM-256M-Instruct", untiled=True, device_map="cpu")
photo = vl.data.example_photos()[0].images
batch = model.prepare(photo, "What is this?")


def milliseconds(work, repeats=7):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return f"{1000 * statistics.median(times):,.0f} ms"


model(batch)  # so that the weights are in memory, and the tower's output is kept
print("model.identity, the first time:", milliseconds(lambda: model.identity, repeats=1))
print("model.identity, again:", milliseconds(lambda: model.identity))
print("model(batch), on a recent photo:", milliseconds(lambda: model(batch)))
for name, probe in (("CKA", vl.probes.CKA()), ("Lens", vl.probes.Lens())):
    cost = milliseconds(lambda probe=probe: model.probe(photo, probe, progress=False))
    print(f"model.probe with {name}, on a recent photo:", cost)
