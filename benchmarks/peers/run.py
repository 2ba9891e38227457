"""The same analyses with this library and with its peers, side by side. Use an idle machine (Linux).

python benchmarks/peers/run.py                           everything
python benchmarks/peers/run.py cka lens --measure time   only these; the file keeps the other figures
python benchmarks/peers/run.py --device cuda             on a GPU; skips without one
python benchmarks/peers/run.py --tiny                    a quick check of the benchmark itself

It fails if a peer's numbers differ from ours.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MARGIN = 0.05
# Freed blocks go straight back to the system, so resident memory follows what is in use. It is slower, which is
# why time is measured in another process.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384", "MKL_DISABLE_FAST_MM": "1"}


def verdict(*ratios):
    """From our time and memory over a peer's."""
    if max(ratios) > 1 + MARGIN:
        return "behind"
    return "ahead" if min(ratios) < 1 - MARGIN else "level"


def table(figures):
    rows = [
        "| Analysis | With | Seconds | Peak MB | Lines | Our time | Our memory | We are | Numbers differ by |",
        "|---" * 9 + "|",
    ]
    for analysis, contenders in figures.items():
        ours = next(iter(contenders.values()))
        if not {"seconds", "megabytes"} <= ours.keys():
            continue
        for name, found in contenders.items():
            best, rise = found["seconds"], found["megabytes"]
            ratios = ours["seconds"] / best, ours["megabytes"] / max(rise, 0.1)
            against = [*(f"{ratio:.2f}" for ratio in ratios), verdict(*ratios), f"{found['gap']:.0e}"]
            cells = [
                analysis if found is ours else "",
                name,
                f"{best:.2f}",
                f"{rise:.0f}",
                str(found["lines"]),
            ]
            rows.append(f"| {' | '.join(cells + ([''] * 4 if found is ours else against))} |")
    return "\n".join(rows)


def help_seconds():
    def once():
        start = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("vlm-lens"), "--help"], check=True, capture_output=True
        )
        return time.perf_counter() - start

    return sorted(once() for _ in range(5))[2]


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def work(options):
    """Runs in a process of its own, and adds each analysis to the file as it ends."""
    warnings.simplefilter("ignore")
    from cases import ANALYSES, TOLERANCE
    from measure import measure

    if unknown := set(options.analyses) - ANALYSES.keys():
        sys.exit(f"There is no analysis {min(unknown)!r}. Choose among {', '.join(ANALYSES)}.")
    names, model = options.analyses or list(ANALYSES), None if options.tiny else SMOLVLM
    for name, found in measure(options.worker, names, model, options.device, options.rounds, options.photos):
        print(name, found, file=sys.stderr, flush=True)
        if differing := [who for who, own in found.items() if not own.get("gap", 0) <= TOLERANCE]:
            sys.exit(f"{differing[0]} gives other numbers for {name}.")
        figures = read(options.out)
        figures[name] = {who: figures.get(name, {}).get(who, {}) | own for who, own in found.items()}
        scratch = options.out.with_suffix(".part")
        scratch.write_text(json.dumps(figures, indent=1))
        scratch.replace(options.out)


def main(options):
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            return print("Skipped: there is no CUDA device.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    # nnsight's default host is the public service. Nothing here is remote.
    quiet = {
        "NDIF_HOST": "http://127.0.0.1:9",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    for what in [options.measure] if options.measure else ["memory", "time"]:
        environment = {**os.environ, **quiet, **(EXACT_MEMORY if what == "memory" else {})}
        if code := subprocess.call([sys.executable, *sys.argv, "--worker", what], env=environment):
            sys.exit(code)
    print(table(read(options.out)))
    print(f"\nvlm-lens --help takes {help_seconds():.2f} s. The figures are in {options.out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("analyses", nargs="*", help="norms, cka, lens, attention, long-attention")
    parser.add_argument("--measure", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, default=4, help="for time")
    parser.add_argument("--photos", type=int, default=2, choices=range(1, 5), help="for memory")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    chosen.out = chosen.out or Path(f"out/peers-{chosen.device}{'-tiny' * chosen.tiny}.json")
    (work if chosen.worker else main)(chosen)
