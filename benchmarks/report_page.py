"""How the time to write a run's page grows with its groups, for the standard probes on a tiny model.

python benchmarks/report_page.py [GROUPS]
"""

import sys
import tempfile
import warnings
from pathlib import Path
from time import perf_counter

import vlm_lens as vl
from vlm_lens.probes.standard import standard_probes

warnings.simplefilter("ignore")  # the tiny model's text is too short to measure
model = vl.wrap(*vl.testing.tiny("gemma3"))
reply = {"max_new_tokens": 4, "min_new_tokens": 4}
with tempfile.TemporaryDirectory() as folder:
    for count in (1, int(sys.argv[1]) if sys.argv[1:] else 100):
        samples = [vl.Sample(vl.testing.photo(seed=i), metadata={"task": f"task {i}"}) for i in range(count)]
        probes = standard_probes(model)
        results = model.probe(samples, probes, generate=reply, groupby="task", batch_size=20, progress=False)
        page = Path(folder) / f"{count}.html"
        start = perf_counter()
        results.write_html(page)
        print(f"{count} groups: {perf_counter() - start:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
