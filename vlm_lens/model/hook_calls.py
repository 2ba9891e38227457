"""TransformerLens's calls over an untouched Hugging Face model: one batch, under hooks and edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from vlm_lens.adapters.base import Adapter
from vlm_lens.adapters.batch import Batch
from vlm_lens.adapters.site import Site
from vlm_lens.adapters.sites import Selector, Sites
from vlm_lens.engine.edit import Edit, PassHook, as_edits, edit_hooks
from vlm_lens.engine.head import Head
from vlm_lens.engine.rows import replies
from vlm_lens.errors import InputError
from vlm_lens.model.calls import Cache, Call, require_batch
from vlm_lens.model.decoding import MORE_OUTPUT, check_decoding, settings_in_force, step_by_step
from vlm_lens.model.identity import Identity, difference, identify
from vlm_lens.model.local_runner import LocalRunner
from vlm_lens.model.placement import require_gradients
from vlm_lens.model.reuse import TowerCache
from vlm_lens.model.runner import Runner
from vlm_lens.model.weights import Weights
from vlm_lens.remote.settings import Remote

Hooks = Sequence[tuple[Any, Callable[..., Any]]]


class SitePoint(HookPoint):  # type: ignore[misc]
    """A site's hook point. TransformerLens's own reads the layer from the name, which fails in the tower."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.name = site.name
        self._layer = site.layer

    def layer(self) -> int | None:
        return self._layer


class Hookable(Weights, HookedRootModule):  # type: ignore[misc]
    """The part of `HookedVLM` that runs one batch, by way of its `runner`."""

    hf_model: Any
    edits: tuple[Edit, ...] = ()  # those of the open `with model.edited(...)` blocks
    _make_partial: Callable[[], Any] | None = None  # gives `partial`

    def __init__(self, hf_model: nn.Module, adapter: Adapter) -> None:
        super().__init__()
        # Not a child, or TransformerLens would rename its parts.
        object.__setattr__(self, "hf_model", hf_model)
        self.adapter = adapter
        self.processor = adapter.processor
        self.tokenizer = adapter.processor.tokenizer
        self.sites: Sites = adapter.sites
        self.training = False  # TransformerLens's tools ask this, and the wrapped model too
        self.hook_dict = self.mod_dict = {site.name: SitePoint(site) for site in self.sites.every}
        self._towers = TowerCache(hf_model, self.sites.tower)
        self.runner: Runner = LocalRunner(hf_model, adapter, self.hook_dict, self._towers)

    @property
    def remote(self) -> Remote | None:
        """The `vl.Remote` settings of a model that runs through nnsight, or else None."""
        return self.runner.remote

    @property
    def reuse(self) -> bool:
        """Whether a photo that was seen lately skips the vision tower. It may be set."""
        return self._towers.enabled

    @reuse.setter
    def reuse(self, enabled: bool) -> None:
        self._towers.enabled = enabled

    @property
    def identity(self) -> Identity:
        return identify(self.hf_model, self.adapter)

    @property
    def head(self) -> Head:
        return self.runner.head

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
        with self._applying(call, fwd_hooks, bwd_hooks, edits, **options):
            return call.returned(self.runner.forward(call))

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
        # TransformerLens stacks layers and multiplies them by the head, so a sharded model's go to one device.
        device = device if device is not None else self.runner.device if self.remote else self.head.device
        metric = (metric or call.score) if incl_bwd else None
        cache = Cache(call, names_filter, metric, device, remove_batch_dim, pos_slice, check_finite)
        with self._applying(call, fwd_hooks, bwd_hooks, edits, **options):
            output = self.runner.forward(call, cache)
        return call.returned(output), cache.finish(self)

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
            batch: From `prepare` or `prepare_batch`. The reply goes on after an `answer=` given there, and
                takes the place of a sample's own answer.
            max_new_tokens: The longest reply.
            fwd_hooks: These see the prompt, then each new token; `hook.ctx["step"]` counts.
            edits: One edit or several, which act before the hooks.
            return_type: "str", or "tokens" for the ids of prompt and reply, [batch, pos].
            **settings: For transformers' `generate`. Unless `do_sample=True`, each token is the likeliest,
                whatever the checkpoint's generation config says.
        """
        require_batch(batch)
        if any(item.unanswered for item in batch.prepared):
            batch = self.adapter.collate([item.unanswered or item for item in batch.prepared])
        call = Call(self.adapter, batch)
        if return_type not in ("str", "tokens"):
            raise InputError(f"return_type is 'str' or 'tokens', not {return_type!r}.")
        check_decoding(settings)
        if (more := [name for name in MORE_OUTPUT if settings.get(name)]) and (
            self.remote or return_type == "str"
        ):
            raise InputError(f"{more[0]} needs return_type='tokens' and a local model.")
        settings["max_new_tokens"] = max_new_tokens
        with self._applying(call, fwd_hooks, (), edits):
            settings = step_by_step(settings) if self.list_hooks() else settings
            settings = settings_in_force(settings, self.hf_model.generation_config)
            ids = self.runner.generate(call, settings)
        if return_type == "tokens":
            return ids
        new = replies(ids[:, batch.shape[1] :], settings.get("eos_token_id"))
        texts = [self.tokenizer.decode(reply, skip_special_tokens=True) for reply in new]
        return texts[0] if len(texts) == 1 else texts

    def trace(self, batch: Batch) -> Any:
        """An nnsight trace of the batch, in which sites go by their names. A remote model's runs on its server.

        In `with model.trace(batch) as trace:`, `trace[name]` reads a site, and takes an assignment or a change in
        place. `trace.logits` is the output, and `trace.model` the Hugging Face model as nnsight wraps it. As in
        nnsight, values are used in forward order, and only those that are saved outlast the block.

        Raises:
            InputError: If hooks or edits are attached, which a trace would run without.
            SiteError: If a site is unknown, used out of order, or edited though it is read-only.

        Example:
            ```python
            with model.trace(batch) as trace:
                visual = trace["blocks.3.hook_visual"].save()
                trace["blocks.8.attn.hook_z"][:, :, 2] = 0
                logits = trace.logits.save()
            ```
        """
        call = Call(self.adapter, batch)
        if self.edits or self.list_hooks():
            raise InputError(
                "A trace would run without the attached hooks and edits. Make their changes in its block, or use "
                "run_with_cache."
            )
        from vlm_lens.remote.tracing import open_trace  # which imports nnsight

        return open_trace(self.hf_model, self.adapter, lambda job: self.runner.trace(call, job))

    def add_hook(self, name: Selector, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for site in self.sites.select(name):
            super().add_hook(site.name, hook, *args, **kwargs)

    def _enable_hook(self, name: Selector, hook: Callable[..., Any], dir: str) -> None:
        self.add_hook(name, hook, dir=dir, level=self.context_level)

    def _check_edits(self, edits: Iterable[Edit]) -> None:
        """Refuses any that holds another model's vectors."""
        made_for = [(edit.name, edit.identity) for edit in edits if edit.identity]
        identity = self.identity if made_for else {}
        for name, theirs in made_for:
            if reason := difference(theirs, identity):
                raise InputError(f"The edit {name!r} was made for another model ({reason}). Make it again.")

    @contextmanager
    def _applying(
        self, call: Call, fwd_hooks: Hooks, bwd_hooks: Hooks, edits: Any, **options: bool
    ) -> Iterator[None]:
        """Attaches a call's hooks and all edits."""
        fwd_hooks = list(fwd_hooks or ())
        bwd_hooks = list(bwd_hooks or ())
        if bwd_hooks:
            require_gradients(self.hf_model)
        for selector, hook in fwd_hooks:
            if not isinstance(hook, PassHook):
                call.require_reached(selector)
        self._check_edits(added := as_edits(edits))
        editing = edit_hooks([*self.edits, *added], call.batch) if self.edits or added else []
        call.hooks = [*editing, *fwd_hooks, *bwd_hooks]
        with (
            self.hooks(fwd_hooks, bwd_hooks, **options) if fwd_hooks or bwd_hooks else nullcontext(),
            self.hooks() if editing else nullcontext(),
        ):
            for name, hook in editing:  # first, so that other hooks see the edited values
                self.add_hook(name, hook, level=self.context_level, prepend=True)
            yield


def _hook_options(kwargs: dict[str, Any]) -> dict[str, bool]:
    """Takes TransformerLens's settings for hooks out of a call's keywords."""
    return {name: kwargs.pop(name) for name in ("reset_hooks_end", "clear_contexts") if name in kwargs}
