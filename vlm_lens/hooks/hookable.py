"""TransformerLens's interface over an untouched Hugging Face model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector, Sites
from vlm_lens.errors import InputError, SiteError
from vlm_lens.hooks import caching
from vlm_lens.hooks.decorators import edit_hooks
from vlm_lens.hooks.engine import finite
from vlm_lens.hooks.generation import replies, step_by_step
from vlm_lens.hooks.head import Head
from vlm_lens.hooks.identity import Identity, identify
from vlm_lens.hooks.local import frozen
from vlm_lens.hooks.memory import out_of_memory
from vlm_lens.hooks.placement import device_of, matrix_of, require_gradients
from vlm_lens.hooks.planning import with_earlier
from vlm_lens.hooks.reuse import TowerCache, replaced
from vlm_lens.hooks.tapping import tapping
from vlm_lens.hooks.taps import Taps
from vlm_lens.hooks.weights import Weights

Hooks = Sequence[tuple[Any, Callable[..., Any]]]
Visit = Callable[[Site, Any, int], Tensor | None]
SMALLER = "Prepare fewer samples at once, or load the model with untiled=True or dtype='bfloat16'."


class Hookable(Weights, HookedRootModule):  # type: ignore[misc]
    """The part of `HookedVLM` that runs one batch under hooks."""

    hf_model: Any
    remote: Any = None  # the `vl.Remote` settings of a model that runs through nnsight
    reuse: bool = True  # whether a photo that was seen lately skips the vision tower
    edits: tuple[Any, ...] = ()  # those of the open `with model.edited(...)` blocks

    def __init__(self, hf_model: nn.Module, adapter: Adapter) -> None:
        super().__init__()
        # Not a child, or TransformerLens would rename its parts.
        object.__setattr__(self, "hf_model", hf_model)
        self.adapter, self.processor = adapter, adapter.processor
        self.tokenizer = adapter.processor.tokenizer
        self.sites: Sites = adapter.sites
        self.training = False  # TransformerLens's tools ask this, and the wrapped model too
        self.hook_dict = self.mod_dict = {name: _hook_point(name) for name in self.sites}
        self._anchor = torch.zeros((), requires_grad=True)
        self._fired: set[str] = set()
        self._towers: dict[nn.Module, TowerCache] = {}

    @property
    def identity(self) -> Identity:
        return identify(self.hf_model, self.adapter)

    @property
    def head(self) -> Head:
        norm, project = map(self.hf_model.get_submodule, (self.adapter.final_norm, self.adapter.head))
        device, weight = device_of(project), matrix_of(project)
        adapter, find = self.adapter, self.hf_model.get_submodule
        return Head(
            norm, project, adapter.softcap, adapter.d_model, self.hf_model.dtype, device, weight, find
        )

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.hf_model._apply(*args, **kwargs)  # so that .to(), .cuda() and .float() aren't silently lost
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = self.hf_model.train(mode).training
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.hf_model.named_parameters(*args, **kwargs)

    def forward(self, batch: Batch, **kwargs: Any) -> Float[Tensor, "batch pos vocab"]:
        with out_of_memory("running the model", SMALLER), self._scoped_edits(batch), self.tapped(batch):
            logits: Tensor = self.hf_model(**{**batch.inputs, **kwargs}).logits
        return logits

    def run_with_hooks(
        self, batch: Batch, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), **kwargs: Any
    ) -> Tensor:
        """Logits, with `hook(activation, hook)` called at each site that a name, glob or predicate picks."""
        options = {name: kwargs.pop(name) for name in ("reset_hooks_end", "clear_contexts") if name in kwargs}
        with self._checked_hooks(fwd_hooks, bwd_hooks, **options):
            return self.forward(batch, **kwargs)

    def run_with_cache(
        self,
        batch: Batch,
        names_filter: Selector | None = None,
        *,
        incl_bwd: bool = False,
        metric: Callable[[Tensor], Tensor] | None = None,
        device: Any = None,
        remove_batch_dim: bool = False,
        pos_slice: Any = None,
        check_finite: bool = True,
        **kwargs: Any,
    ) -> tuple[Tensor, ActivationCache]:
        """Logits and activations. The tower's attention patterns are so large that they must be asked for.

        `incl_bwd` adds "SITE_grad", the gradient of `metric(logits)`: by default the log-probability of the
        forced answer, or of the likeliest next token. No weight's `.grad` is touched.
        """
        if incl_bwd:
            require_gradients(self.hf_model)
        cache = caching.Cache(self, batch, names_filter, device, remove_batch_dim, pos_slice, check_finite)
        forward, backward = cache.hooks(""), cache.hooks("_grad") if incl_bwd else []
        with (
            out_of_memory("caching", f"Name fewer sites in names_filter, or pass device='cpu'. {SMALLER}"),
            self.hooks(forward, backward),
            torch.set_grad_enabled(incl_bwd),
            frozen(self.hf_model, incl_bwd),
        ):
            logits = self.forward(batch, **kwargs)
            self._require_fired([names_filter] if names_filter is not None else [])
            if incl_bwd:
                value = metric(logits) if metric else caching.reply_score(logits, batch)
                torch.autograd.grad(value, self._anchor, allow_unused=True)
        return logits.detach(), cache.finish(incl_bwd)

    def generate(
        self,
        batch: Batch,
        max_new_tokens: int = 50,
        *,
        fwd_hooks: Hooks = (),
        return_type: str = "str",
        **settings: Any,
    ) -> Any:
        """The reply, or a list of them for several samples. Greedy unless `do_sample=True`.

        Hooks see the prompt, then each new token; `hook.ctx["step"]` counts. `return_type="tokens"` gives the
        ids of prompt and reply, [batch, pos]. Other settings go to transformers' `generate`.
        """
        if return_type not in ("str", "tokens"):
            raise InputError(f"return_type is 'str' or 'tokens', not {return_type!r}.")
        settings = {"do_sample": False, "max_new_tokens": max_new_tokens, **settings}
        with (
            out_of_memory("generating", f"Lower max_new_tokens. {SMALLER}"),
            self._checked_hooks(fwd_hooks, ()),
            self._scoped_edits(batch),
            self.tapped(batch) as taps,
            self.hf_model.register_forward_hook(_check_logits),
        ):
            ids = self.hf_model.generate(
                **batch.generation_inputs, **(step_by_step(settings) if taps.sites else settings)
            )
        if return_type == "tokens":
            return ids
        eos = settings.get("eos_token_id", self.hf_model.generation_config.eos_token_id)
        new = replies(ids[:, batch.inputs["input_ids"].shape[1] :], eos)
        texts = [self.tokenizer.decode(reply, skip_special_tokens=True) for reply in new]
        return texts[0] if len(texts) == 1 else texts

    def add_hook(self, name: Selector, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for site in self.sites.select(name):
            super().add_hook(site.name, hook, *args, **kwargs)

    def _enable_hook(self, name: Selector, hook: Callable[..., Any], dir: str) -> None:
        self.add_hook(name, hook, dir=dir, level=self.context_level)

    # Plumbing

    def _one_run(self, samples: int | None) -> AbstractContextManager[Any]:
        """A block in which the weights don't change."""
        return kept.one_run(samples) if (kept := self._tower_cache()) else nullcontext()

    def _tower_cache(self) -> TowerCache | None:
        if not self.reuse or self.sites.tower is None:
            return None
        if (tower := self.hf_model.get_submodule(self.sites.tower)) not in self._towers:
            self._towers = {tower: TowerCache(tower)}
        return self._towers[tower]

    @contextmanager
    def _scoped_edits(self, batch: Batch) -> Iterator[None]:
        """As hooks that come before all others, so that those see the edited values."""
        caching.require_batch(batch)
        hooks = edit_hooks(self.edits, batch) if self.edits else []
        with self.hooks() if hooks else nullcontext():
            for name, hook in hooks:
                self.add_hook(name, hook, level=self.context_level, prepend=True)
            yield
        if hooks and not self.remote:  # a server checks by itself
            hooks[0][1].check()

    @contextmanager
    def tapped(
        self,
        batch: Batch,
        sites: Sequence[Site] = (),
        visit: Visit | None = None,
        writes: Callable[[Site], bool] = lambda site: False,
    ) -> Iterator[Taps]:
        """Within this block `hf_model` calls the hook points that have hooks, then `visit` at `sites`."""
        caching.require_batch(batch)
        hooked = {name for name, point in self.hook_dict.items() if point.fwd_hooks or point.bwd_hooks}
        visited = {site.name for site in sites}

        def dispatch(site: Site, x: Any, step: int) -> Tensor | None:
            changed = self._call_point(site, x, step) if site.name in hooked else None
            if visit and site.name in visited:
                edited = visit(site, x if changed is None else changed, step)
                return changed if edited is None else edited
            return changed

        taps = Taps(with_earlier(self.sites, hooked | visited), batch.samples, dispatch)
        self._fired = taps.fired
        for name in hooked:
            self.hook_dict[name].ctx["batch"] = batch
        kept = self._tower_cache()
        with (
            tapping(self.hf_model, taps, lambda site: site.name in hooked or writes(site)),
            replaced(kept.tower, kept) if kept else nullcontext(),
        ):
            yield taps

    def _call_point(self, site: Site, x: Tensor, step: int) -> Tensor:
        point = self.hook_dict[site.name]
        point.ctx["step"] = step
        if point.bwd_hooks and torch.is_grad_enabled():
            # A gradient asked of this zero passes every backward hook, and needs no trainable weight.
            x = x + self._anchor
        result: Tensor = point(x)
        return result

    @contextmanager
    def _checked_hooks(self, fwd_hooks: Hooks, bwd_hooks: Hooks, **options: bool) -> Iterator[None]:
        if bwd_hooks:
            require_gradients(self.hf_model)
        with self.hooks(fwd_hooks, bwd_hooks, **options):
            yield
            self._require_fired([name for name, _ in (*fwd_hooks, *bwd_hooks)])
        for _, hook in fwd_hooks:
            getattr(hook, "check", lambda: None)()  # from `as_hooks`: did the edit touch anything?

    def _require_fired(self, selectors: Iterable[Selector]) -> None:
        for selector in selectors:
            if not isinstance(selector, str) and not callable(selector):
                self._require_fired(selector)
            elif not self._fired & (names := {site.name for site in self.sites.select(selector)}):
                raise SiteError(
                    f"{min(names)} never fired. Sites that handle images need a prompt with an image."
                )


def _hook_point(name: str) -> HookPoint:
    point = HookPoint()
    point.name = name
    return point


def _check_logits(module: nn.Module, args: Any, output: Any) -> None:
    finite(output.logits[:, -1], "The model's output")  # a reply chosen from NaN looks like any other
