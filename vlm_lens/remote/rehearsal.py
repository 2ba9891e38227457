"""How large probes' states become, found by running them on noise in the shape of the model's activations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.attention import Attention
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.head import Head
from vlm_lens.engine.plain import size_of
from vlm_lens.engine.plan import Plan, States

LARGE = 2**27  # bytes, beyond which a state is no longer doubled


class _Head(Head):
    recovered = 0  # bytes that a sandbox would hold, were the unembedding's rows asked for

    def rows(self, ids: Tensor | None = None) -> Tensor:
        self.recovered = 2 * super().rows().numel()
        return super().rows(ids)


def one_sample(model: Any, plan: Plan, sample: Tokens) -> tuple[States, int]:
    """The states, and the bytes that were held while making them. `model` is a `HookedVLM`."""
    plan = Plan(plan.readers, [], plan.sites, plan.final, plan.generate, plan.groupby)
    head, states, largest = _head(model), States(), 0
    engine = Pass(plan, [sample], head)
    steps = plan.generate["max_new_tokens"] if plan.generate else 1
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(plan.needs_grad):
        torch.manual_seed(0)
        link: Any = 0  # so that the last site depends on those that ask for gradients
        for step in range(steps):
            for site in (site for site in plan.sites if not step or site.space == "sequence"):
                x = _noise(model, site, sample, step, engine.writes(site))
                largest = max(largest, size_of(x))
                x = engine.visit(site, x + link if isinstance(x, Tensor) else x, step)
                link = link if x is None else link + 0 * x.sum()
        held = size_of(engine._readings)
        engine.finish(states, [torch.zeros(steps, dtype=torch.long)] if plan.generate else None)
    return states, held + 4 * largest + head.recovered  # a site's tensor, and copies of it


def size_after(reducer: Any, state: Any, samples: int) -> int:
    """By merging the state with itself: a mean stays as it is, a list doubles, a bounded sample levels off."""
    count, size = 1, size_of(state)
    while count < samples:
        state = reducer.merge(state, state)
        doubled = size_of(state)
        if doubled <= size:
            break
        if 2 * count >= samples or doubled > LARGE:
            return size + (doubled - size) * (samples - count) // count
        count, size = 2 * count, doubled
    return size


def _noise(model: Any, site: Site, sample: Tokens, step: int, whole: bool) -> Any:
    tokens = 1 if step else len(sample.patches.get(site.space, ()))
    if not site.heads and not site.is_pattern:
        return torch.randn(1, tokens, site.width or 0)
    prefix, _, hook = site.name.rpartition(".")
    like = model.sites[f"{prefix}.hook_{hook[-1] if hook[-1] in 'kv' else 'q'}"]
    width = model.hf_model.get_submodule(like.module).out_features // (like.chunk[1] if like.chunk else 1)
    heads = width // (like.width or 1)
    if not site.is_pattern:
        return torch.randn(1, tokens, heads, like.width or 1)
    keys = len(sample.patches[site.keys or ""]) + (step if site.keys == "sequence" else 0)
    attention = Attention(torch.randn(1, heads, tokens, 2), torch.randn(1, 1, keys, 2), None)
    return attention.full() if whole else attention


def _head(model: Any) -> _Head:
    def module(path: str) -> Any:
        width = getattr(model.hf_model.get_submodule(path), "out_features", None)
        return (lambda x: x) if width is None else lambda x: x[..., :1] * torch.linspace(-1, 1, width)

    adapter = model.adapter
    project = module(adapter.head)
    rows = project(torch.ones(1))[:, None].expand(-1, adapter.d_model)
    return _Head(
        lambda x: x, project, None, adapter.d_model, torch.float32, torch.device("cpu"), rows, module
    )
