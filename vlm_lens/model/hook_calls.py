"""TransformerLens's interface over an untouched Hugging Face model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector, Sites
from vlm_lens.engine.forward_pass import finite
from vlm_lens.engine.generation import replies, step_by_step
from vlm_lens.engine.head import Head
from vlm_lens.engine.resolve import with_earlier
from vlm_lens.engine.taps import Taps
from vlm_lens.errors import InputError, SiteError
from vlm_lens.model import caching
from vlm_lens.model.calls import Call, require_batch
from vlm_lens.model.decoding import MORE_OUTPUT, check_decoding, settings_in_force
from vlm_lens.model.decorators import PassHook, as_edits, edit_hooks
from vlm_lens.model.identity import Identity, identify
from vlm_lens.model.local_runner import frozen
from vlm_lens.model.memory import out_of_memory
from vlm_lens.model.placement import device_of, matrix_of, require_gradients
from vlm_lens.model.reuse import TowerCache, replaced
from vlm_lens.model.run import check_edits
from vlm_lens.model.torch_hooks import tapping
from vlm_lens.model.weights import Weights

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

    def forward(self, batch: Batch, *, fwd_hooks: Hooks = (), edits: Any = (), **kwargs: Any) -> Any:
        """Runs the model on a batch.

        Args:
            batch: From `prepare` or `prepare_batch`.
            fwd_hooks: Pairs of a site's name, glob or predicate, and `hook(activation, hook)`.
            edits: One edit or several, which act before the hooks.
            **kwargs: `return_type` is "logits", "loss", "both" or None, and `loss_per_token` and `stop_at_layer`
                are as in TransformerLens. `logits_to_keep`, `use_cache` and the names in `batch.inputs` go to the
                Hugging Face model.

        Returns:
            By default the logits, [batch, pos, vocab]. The loss is the mean over the forced answers' tokens, or
            without any over the text's. With `stop_at_layer`, the residual stream as that block would get it.

        Raises:
            InputError: For any other keyword.
        """
        return self.run_with_hooks(batch, fwd_hooks, edits=edits, **kwargs)

    def run_with_hooks(
        self, batch: Batch, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), *, edits: Any = (), **kwargs: Any
    ) -> Any:
        """As `forward`, with backward hooks too. `reset_hooks_end` and `clear_contexts` are TransformerLens's."""
        options = _hook_options(kwargs)
        call = Call(self.adapter, batch, **kwargs)
        with self._applying(batch, fwd_hooks, bwd_hooks, edits, call.unreached, **options):
            return call.returned(self._run(batch, call))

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
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        edits: Any = (),
        **kwargs: Any,
    ) -> tuple[Any, ActivationCache]:
        """What `run_with_hooks` returns, and the activations as its hooks and edits leave them.

        The tower's attention patterns are so large that they must be asked for. `incl_bwd` adds "SITE_grad", the
        gradient of `metric(logits)`: by default of the loss if that is asked for, or else of the log-probability
        of the forced answer or the likeliest next token. No weight's `.grad` is touched.
        """
        options = _hook_options(kwargs)
        call = Call(self.adapter, batch, **kwargs)
        if (metric or bwd_hooks) and not incl_bwd:
            raise InputError("metric and bwd_hooks need a backward pass. Add incl_bwd=True.")
        if incl_bwd and call.stop and not metric:
            raise InputError(
                "With stop_at_layer there are no logits to differentiate. Give a metric of the stream."
            )
        if names_filter is not None:
            self._require_reached([names_filter], call.unreached)
        device = self._cache_device if device is None else device
        cache = caching.Cache(
            self, batch, names_filter, call, device, remove_batch_dim, pos_slice, check_finite
        )
        with self._applying(batch, fwd_hooks, bwd_hooks, edits, call.unreached, **options):
            output = self._fill(cache, call, (metric or caching.default_metric(call)) if incl_bwd else None)
        return call.returned(output), cache.finish(incl_bwd)

    def generate(
        self,
        batch: Batch,
        max_new_tokens: int = 50,
        *,
        fwd_hooks: Hooks = (),
        edits: Any = (),
        return_type: str = "str",
        **settings: Any,
    ) -> Any:
        """The reply, or a list of them for several samples.

        Args:
            batch: From `prepare` or `prepare_batch`. The reply goes on after any forced answer in it.
            max_new_tokens: The longest reply.
            fwd_hooks: These see the prompt, then each new token; `hook.ctx["step"]` counts.
            edits: One edit or several, which act before the hooks.
            return_type: "str", or "tokens" for the ids of prompt and reply, [batch, pos].
            **settings: For transformers' `generate`. Unless `do_sample=True`, each token is the likeliest,
                whatever the checkpoint's generation config says.
        """
        require_batch(batch)
        if return_type not in ("str", "tokens"):
            raise InputError(f"return_type is 'str' or 'tokens', not {return_type!r}.")
        check_decoding(settings)
        if (more := [name for name in MORE_OUTPUT if settings.get(name)]) and (
            self.remote or return_type == "str"
        ):
            raise InputError(f"{more[0]} needs return_type='tokens' and a local model.")
        settings["max_new_tokens"] = max_new_tokens
        with self._applying(batch, fwd_hooks, (), edits):
            settings = step_by_step(settings) if self._hooked_sites() else settings
            settings = settings_in_force(settings, self.hf_model.generation_config)
            ids = self._generate(batch, settings)
        if return_type == "tokens":
            return ids
        new = replies(ids[:, batch.shape[1] :], settings.get("eos_token_id"))
        texts = [self.tokenizer.decode(reply, skip_special_tokens=True) for reply in new]
        return texts[0] if len(texts) == 1 else texts

    def add_hook(self, name: Selector, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for site in self.sites.select(name):
            super().add_hook(site.name, hook, *args, **kwargs)

    def _enable_hook(self, name: Selector, hook: Callable[..., Any], dir: str) -> None:
        self.add_hook(name, hook, dir=dir, level=self.context_level)

    # Running here. A remote model replaces these.

    @property
    def _cache_device(self) -> Any:
        """TransformerLens stacks layers and multiplies them by the head, so a sharded model's go to one device."""
        return self.head.device

    def _run(self, batch: Batch, call: Call) -> Tensor:
        """The logits, or the stream where the call stops."""

        def stop(site: Site, x: Tensor, step: int) -> None:
            raise _Stopped(x)

        inputs = {**batch.to(device_of(self.hf_model)).inputs, **call.inputs}
        try:
            with (
                out_of_memory("running the model", SMALLER),
                self.tapped(batch, [call.stop] * bool(call.stop), stop),
            ):
                output: Tensor = self.hf_model(**inputs).logits
        except _Stopped as stopped:
            (output,) = stopped.args
        return output

    def _fill(self, cache: caching.Cache, call: Call, metric: Callable[[Tensor], Tensor] | None) -> Tensor:
        """`_run`, which leaves its activations in `cache`, and with a metric their gradients."""
        if metric:
            require_gradients(self.hf_model)
        with (
            out_of_memory("caching", f"Name fewer sites in names_filter, or pass device='cpu'. {SMALLER}"),
            self.hooks(cache.hooks(""), cache.hooks("_grad") if metric else []),
            torch.set_grad_enabled(bool(metric)),
            frozen(self.hf_model, bool(metric)),
        ):
            output = self._run(call.batch, call)
            self._require_fired(cache.named)
            if metric:
                torch.autograd.grad(metric(output), self._anchor, allow_unused=True)
        return output.detach()

    def _generate(self, batch: Batch, settings: dict[str, Any]) -> Any:
        """The ids of prompt and reply."""
        with (
            out_of_memory("generating", f"Lower max_new_tokens. {SMALLER}"),
            self.tapped(batch),
            self.hf_model.register_forward_hook(_check_logits),
        ):
            return self.hf_model.generate(**batch.to(device_of(self.hf_model)).generation_inputs, **settings)

    def _check_effect(self, hooks: Hooks, unreached: Collection[str]) -> None:
        self._require_fired([name for name, _ in hooks if not self._is_unreached(name, unreached)])
        for engine in {hook.engine for _, hook in hooks if isinstance(hook, PassHook)}:
            engine.check(unreached)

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
    def _applying(
        self,
        batch: Batch,
        fwd_hooks: Hooks,
        bwd_hooks: Hooks,
        edits: Any,
        unreached: Collection[str] = (),
        **options: bool,
    ) -> Iterator[None]:
        """Attaches a call's hooks and all edits, and afterwards refuses any that had no chance to act."""
        fwd_hooks = list(fwd_hooks or ())
        bwd_hooks = list(bwd_hooks or ())
        if bwd_hooks:
            require_gradients(self.hf_model)
        self._require_reached([name for name, hook in fwd_hooks if not isinstance(hook, PassHook)], unreached)
        check_edits(self, added := as_edits(edits))
        editing = edit_hooks([*self.edits, *added], batch) if self.edits or added else []
        with (
            self.hooks(fwd_hooks, bwd_hooks, **options) if fwd_hooks or bwd_hooks else nullcontext(),
            self.hooks() if editing else nullcontext(),
        ):
            for name, hook in editing:  # first, so that other hooks see the edited values
                self.add_hook(name, hook, level=self.context_level, prepend=True)
            yield
            self._check_effect([*editing, *fwd_hooks, *bwd_hooks], unreached)

    @contextmanager
    def tapped(
        self,
        batch: Batch,
        sites: Sequence[Site] = (),
        visit: Visit | None = None,
        writes: Callable[[Site], bool] = lambda site: False,
    ) -> Iterator[Taps]:
        """Within this block `hf_model` calls the hook points that have hooks, then `visit` at `sites`."""
        require_batch(batch)
        hooked = self._hooked_sites()
        visited = {site.name for site in sites}

        def dispatch(site: Site, x: Any, step: int) -> Tensor | None:
            changed = self._call_point(site, x, step) if site.name in hooked else None
            if visit and site.name in visited:
                edited = visit(site, x if changed is None else changed, step)
                return changed if edited is None else edited
            return changed

        ours = [site for site in sites if site.name not in self.sites]
        known = with_earlier(self.sites, hooked | visited - {site.name for site in ours})
        taps = Taps([*known, *ours], batch.samples, dispatch)
        self._fired = taps.fired
        head = self.head
        for name in hooked:
            self.hook_dict[name].ctx.update(batch=batch, head=head)
        kept = self._tower_cache()
        with (
            tapping(self.hf_model, taps, lambda site: site.name in hooked or writes(site)),
            replaced(kept.tower, kept) if kept else nullcontext(),
        ):
            yield taps

    def _hooked_sites(self) -> set[str]:
        return {name for name, point in self.hook_dict.items() if point.fwd_hooks or point.bwd_hooks}

    def _call_point(self, site: Site, x: Tensor, step: int) -> Tensor:
        point = self.hook_dict[site.name]
        point.ctx["step"] = step
        if point.bwd_hooks and torch.is_grad_enabled():
            # A gradient asked of this zero passes every backward hook, and needs no trainable weight.
            x = x + self._anchor
        result: Tensor = point(x)
        return result

    def _is_unreached(self, selector: Selector, unreached: Collection[str]) -> bool:
        return bool(unreached) and all(site.name in unreached for site in self.sites.select(selector))

    def _require_reached(self, selectors: Iterable[Selector], unreached: Collection[str]) -> None:
        for selector in selectors:
            if self._is_unreached(selector, unreached):
                raise SiteError(
                    f"{self.sites.select(selector)[0].name} comes after stop_at_layer, so it can't fire."
                )

    def _require_fired(self, selectors: Iterable[Selector]) -> None:
        for selector in selectors:
            if not isinstance(selector, str) and not callable(selector):
                self._require_fired(selector)
            elif not self._fired & (names := {site.name for site in self.sites.select(selector)}):
                raise SiteError(
                    f"{min(names)} never fired. Sites that handle images need a prompt with an image."
                )


class _Stopped(Exception):
    """Leaves the forward pass, with the stream."""


def _hook_options(kwargs: dict[str, Any]) -> dict[str, bool]:
    """Takes TransformerLens's settings for hooks out of a call's keywords."""
    return {name: kwargs.pop(name) for name in ("reset_hooks_end", "clear_contexts") if name in kwargs}


def _hook_point(name: str) -> HookPoint:
    point = HookPoint()
    point.name = name
    return point


def _check_logits(module: nn.Module, args: Any, output: Any) -> None:
    finite(output.logits[:, -1], "The model's output")  # a reply chosen from NaN looks like any other
