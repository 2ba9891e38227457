"""One batch under TransformerLens hooks, for `run_with_cache`, `run_with_hooks` and `generate`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vlm_lens.adapters.site import Site
from vlm_lens.engine.finite import finite
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.plan import Plan
from vlm_lens.errors import InputError
from vlm_lens.remote.on_server.served import Served
from vlm_lens.remote.on_server.walk import Stop, Walk


class Point:
    """Stands in for a `HookPoint`. What hooks leave in `ctx` comes back."""

    def __init__(self, site: Site, ctx: dict[str, Any]) -> None:
        self.name = site.name
        self.ctx = ctx
        self._layer = site.layer

    def layer(self) -> int | None:
        return self._layer


class HookJob:
    """`hooks` holds, by site, functions and the plans of edits that were given `as_hooks`."""

    def __init__(
        self, route: list[Stop], hooks: dict[str, list[Any]], points: dict[str, Point], cached: set[str]
    ) -> None:
        self.route = route
        self.hooks = hooks
        self.points = points
        self.cached = cached
        self.cache: dict[str, Tensor] = {}
        self.passes: dict[Plan, Pass] = {}
        self.idle: dict[Any, str] = {}  # hooks that have had no effect yet

    def run(self, served: Served, work: dict[str, Any]) -> dict[str, Any]:
        samples = work["batch"].samples
        inputs = work["batch"].unpack()
        settings = work["generate"]
        for name, hooks in self.hooks.items():
            for hook in hooks:
                if isinstance(hook, Plan):
                    self.passes[hook] = Pass(hook, samples, served.head)
                else:
                    self.idle[hook] = name
        visitor = (samples, self.visit, lambda site: True)
        walk = Walk(served.model, self.route, *visitor)

        def logits(tracer: Any) -> Any:
            walk.forward()
            return served.model.output.logits

        if work["stop"]:
            self.cached.add(work["stop"])
            served.forward(inputs, lambda tracer: walk.forward(), stop=True)
            result = self.cache.pop(work["stop"])
        elif settings is None:
            result = served.forward({"logits_to_keep": 0, **inputs}, logits)
        elif self.route:
            result = served.reply_followed(inputs, settings, work["seed"], self.route, *visitor)
        else:
            result = served.reply(inputs, settings)
            # A reply chosen from NaN looks like any other, and only a second pass can see its logits.
            new = result[:: len(result) // len(samples), :-1]
            again = {**served.append_reply(inputs, new), "logits_to_keep": result.shape[1]}
            finite(served.forward(again, logits), "The model's output")
        for engine in self.passes.values():
            engine.check(work["unreached"])
        if self.idle:
            raise InputError(
                f"A hook at {min(self.idle.values())} changed nothing and left nothing in hook.ctx. Whatever it "
                "stored stays on the server: use run_with_cache or a probe to bring values back."
            )
        return {"result": result, "cache": self.cache, "ctx": {n: p.ctx for n, p in self.points.items()}}

    def visit(self, site: Site, x: Tensor, step: int) -> Tensor | None:
        hooks = self.hooks.get(site.name, ())
        x = x.clone() if hooks else x  # so that an edit in place is seen, and sent on
        for hook in hooks:
            new = self._call(hook, site, x, step)
            x = x if new is None else new
        if site.name in self.cached:
            self.cache[site.name] = x.to("cpu", copy=True)
        return x if hooks else None

    def _call(self, hook: Any, site: Site, x: Tensor, step: int) -> Any:
        if isinstance(hook, Plan):
            return self.passes[hook].visit(site, x, step)
        point = self.points[site.name]
        version = x._version
        point.ctx["step"] = step
        before = dict(point.ctx)
        new = hook(x, hook=point)
        wrote = any(
            value is not before.get(key) or isinstance(value, list) for key, value in point.ctx.items()
        )
        if wrote or x._version != version or (new is not None and new is not x):
            self.idle.pop(hook, None)
        return new
