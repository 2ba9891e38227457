"""Each analysis, who does it and how, and what it means for two of them to agree."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import with_bridge
import with_ckatorch
import with_nnsight
import with_transformers
import with_vlm_lens

OURS = "vlm_lens"
PEERS = {
    OURS: with_vlm_lens,
    "TransformerBridge": with_bridge,
    "nnsight": with_nnsight,
    "transformers": with_transformers,
}
PROMPT = "Describe the image."
LONG_PROMPT = "Read these notes, then describe the image." + " The light was low and the room was still." * 70
TOLERANCE = 1e-3  # eager and fused attention round differently, through 42 layers


@dataclass
class Contender:
    load: Callable
    analyse: Callable

    @property
    def lines(self):
        """Lines of code in both functions and in all of this folder's that they call."""
        return sum(len(code_lines(function)) for function in reached(self.load) | reached(self.analyse))


@dataclass
class Analysis:
    contenders: dict[str, Contender]
    arguments: tuple = (PROMPT,)
    ranked: bool = False  # the answer is [photo, (probability, token id), site, patch, rank]

    def run(self, name, model, photos):
        answer = self.contenders[name].analyse(model, photos, *self.arguments)
        if name == OURS:
            model.forget()  # we pay for keeping the tower's output, and no later run profits from it
        return np.asarray(answer.cpu() if isinstance(answer, torch.Tensor) else answer, dtype=float)

    def gap(self, ours, theirs):
        """The largest difference, relative for values over 1. Another shape or other words count as infinite."""
        if ours.shape != theirs.shape:
            return np.inf
        if self.ranked:
            (ours, our_words), (theirs, their_words) = ours.swapaxes(0, 1), theirs.swapaxes(0, 1)
            # Words that are as likely as the next may swap, and the last may swap with one that isn't listed.
            clear = ours[..., 1:] < 0.99 * ours[..., :-1]
            clear[..., 1:] &= clear[..., :-1].copy()
            if (our_words != their_words)[..., :-1][clear].any():
                return np.inf
        return float((abs(ours - theirs) / np.maximum(abs(ours), 1)).max())


def everyone(function):
    loader = "load_for_attention" if function == "attention" else "load"
    return {
        name: Contender(getattr(module, loader, module.load), getattr(module, function))
        for name, module in PEERS.items()
    }


IN_THE_TRACE = {
    "nnsight, reducing in the trace": Contender(with_nnsight.load, with_nnsight.norms_in_the_trace)
}
ANALYSES = {
    "norms": Analysis(everyone("norms") | IN_THE_TRACE),
    "cka": Analysis(everyone("cka") | {"ckatorch": Contender(with_ckatorch.load, with_ckatorch.cka)}),
    "lens": Analysis(everyone("lens"), ranked=True),
    "attention": Analysis(everyone("attention"), (PROMPT, 20)),
    "long-attention": Analysis(everyone("attention"), (LONG_PROMPT, 2)),
}


def parsed(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def reached(function):
    function = inspect.unwrap(function)
    found = {function}
    for name in {node.id for node in ast.walk(parsed(function)) if isinstance(node, ast.Name)}:
        other = inspect.unwrap(function.__globals__.get(name))
        if inspect.isfunction(other) and Path(inspect.getfile(other)).parent == Path(__file__).parent:
            found |= reached(other)
    return found


def code_lines(function):
    """As the formatter lays them out, without blank lines, comments and the docstring."""
    lines = [line.strip() for line in inspect.getsource(function).splitlines()]
    return [line for line in lines if line and not line.startswith(("#", '"""'))]
