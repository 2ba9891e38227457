"""The size of a reduced reply, against the activations that plain nnsight would download for the same probe.

    python benchmarks/remote_reply.py [MODEL]

Jobs are serialised and run in this process, as with remote="local". Sizes are before compression, in float32.
"""

import sys

import vlm_lens as vl
from vlm_lens.engine.plain import flatten
from vlm_lens.model.feeding import Options
from vlm_lens.model.run import reduce

PHOTOS, NEW_TOKENS = 20, 8


class Tally:
    """Counts the bytes of each whole activation that a probe's sites hold."""

    def __init__(self, reducer):
        self.sites = reducer.sites
        self.needs_generation = self.each_step = getattr(reducer, "needs_generation", False)
        self.tokens = ("all", "generated") if self.each_step else "all"

    def read(self, x, ctx):
        return x.nbytes

    def update(self, state, readings, ctx):
        return (state or 0) + sum(sum(x) if self.each_step else x for x in readings.values())

    def merge(self, a, b):
        return a + b


def reply_bytes(state):
    tensors = []
    return len(str(flatten(state, tensors))) + sum(x.nbytes for x in tensors)


def main():
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = vl.load(name, untiled=True, remote=vl.Remote("local", job_seconds=1e6))
    probes = {
        "CKA": vl.probes.CKA(),
        "Fourier": vl.probes.Fourier(),
        "attention mass": vl.probes.AttentionMass(),
    }
    reducers = {name: probe.reducer(model) for name, probe in probes.items()}
    reducers |= {f"plain {name}": Tally(reducer) for name, reducer in reducers.items()}
    photos = [vl.testing.photo(640, 480, seed=seed) for seed in range(PHOTOS)]
    options = Options(generate={"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}, progress=False)

    few = reduce(model, photos[:2], reducers, options).states
    before = model.runner.client.bytes_down
    many = reduce(model, photos, reducers, options).states
    assert model.runner.client.jobs == 2
    print(f"{'':<16}{'reply, 2 photos':>18}{f'reply, {PHOTOS} photos':>18}{'activations':>14}{'ratio':>8}")
    for name in probes:
        small, large, plain = reply_bytes(few[name]), reply_bytes(many[name]), many[f"plain {name}"][None]
        print(f"{name:<16}{small:>18,}{large:>18,}{plain:>14,}{plain / large:>8,.0f}")
    print(f"The whole replies were {before:,} and {model.runner.client.bytes_down - before:,} bytes.")


if __name__ == "__main__":
    main()
