"""What a job does on the server, and how it answers."""

from __future__ import annotations

import time
from typing import Any

import torch

from vlm_lens.adapters.tokens import Tokens
from vlm_lens.engine.forward_pass import Pass
from vlm_lens.engine.plain import flatten, size_of, unpack
from vlm_lens.engine.plan import States
from vlm_lens.engine.rows import repeated
from vlm_lens.errors import InputError, VLMLensError
from vlm_lens.remote.on_server.served import Served
from vlm_lens.remote.on_server.walk import Stop, Walk

Packed = tuple[dict[str, Any], list[Tokens]]  # a batch's packed inputs, and its samples


def serve(model: Any, layout: dict[str, Any], task: Any, work: Any) -> tuple[Any, list[Any]]:
    """A flattened reply. Errors come back in it, so that they keep their kind and are never retried."""
    tensors: list[Any] = []
    try:
        with torch.no_grad():
            served = Served(model, layout)
            reply = {"dtype": str(served.head.dtype), "value": task.run(served, work)}
        return flatten(reply, tensors), tensors
    except Exception as error:
        return flatten({"error": _describe(error)}, tensors), []


class Greet:
    def run(self, served: Served, work: None) -> bool:
        return served.sandboxed


class Reduce:
    """Runs a plan over as many of a job's batches as fit its time and its reply's size."""

    def __init__(self, plan: Any, route: list[Stop], stage_routes: list[list[Stop]]) -> None:
        self.plan = plan
        self.route = route
        self.stage_routes = stage_routes

    def run(self, served: Served, work: dict[str, Any]) -> dict[str, Any]:
        if self.plan.needs_grad and served.sandboxed:
            raise InputError(
                "This server runs your jobs in a sandbox, which has no gradients. Fit transports with "
                "method='ridge' and sweep with method='exact', or use a trusted key or a server of your own."
            )
        states: States = {}
        started = time.monotonic()
        done = 0
        size = 0
        for packed, samples in work["batches"]:
            with torch.set_grad_enabled(self.plan.needs_grad):
                run = self._sweep if self.plan.stages else self._batch
                run(served, {name: unpack(x) for name, x in packed.items()}, samples, states)
            # A state with an export is working material of a bounded size, such as a sample of tokens.
            kept = [states[n] for n, reader in self.plan.readers.items() if not reader.exports]
            done = done + 1
            before = size
            size = size_of(kept)
            # Ending early helps only where the state grows with the samples.
            too_large = done > 1 and size > max(before, work["reply_bytes"])
            if not work["whole"] and (too_large or time.monotonic() - started > work["seconds"]):
                break
        exported = work["export"] and done == len(work["batches"])
        if exported:
            states = served.within(lambda: self._export(served, states))
        return {
            "states": states,
            "batches": done,
            "exported": exported,
            "seconds": time.monotonic() - started,
        }

    def _export(self, served: Served, states: States) -> States:
        with torch.autocast(served.head.device.type, enabled=False):
            exported: States = self.plan.export(states)
            return exported

    def _sweep(self, served: Served, inputs: dict[str, Any], samples: list[Tokens], states: States) -> None:
        kept: dict[str, Any] = {}

        def run(stage: int, scratch: list[dict[str, Any]]) -> States:
            plan = self.plan.stages[stage]
            copies = len(scratch)
            engine = Pass(plan, samples * copies, served.head, scratch)
            walk = Walk(served.model, self.stage_routes[stage], engine.samples, engine.visit, engine.writes)

            def follow(tracer: Any) -> States:
                found: States = {}
                for path in plan.skips:
                    served.model.get(path).skip(repeated(kept[path], copies))
                walk.forward()
                engine.finish(found)
                return found

            found: States = served.forward(repeated(inputs, copies), follow, True)
            kept.update(walk.kept)
            return found

        self.plan.sweep(run, samples[0], states, lambda status: None)

    def _batch(self, served: Served, inputs: dict[str, Any], samples: list[Tokens], states: States) -> None:
        engine = Pass(self.plan, samples, served.head)
        walk = Walk(served.model, self.route, samples, engine.visit, engine.writes)

        def follow(steps: int, generated: Any) -> None:
            walk.forward(steps)
            engine.finish(states, generated)

        if self.plan.generate is None:
            served.forward(inputs, lambda tracer: follow(1, None), self.plan.early_stop)
            return
        settings = dict(self.plan.generate)
        seed = samples[0].key + settings.pop("seed", 0)
        if self.plan.edits or settings["do_sample"]:
            generated = served.replies(served.reply_stepwise(inputs, settings, walk, seed), settings)
            served.within(lambda: engine.finish(states, generated))
        else:
            new = served.reply(inputs, settings)
            whole = served.extended(inputs, new[:, :-1])  # the last token never enters the model
            served.forward(whole, lambda tracer: follow(new.shape[1], served.replies(new, settings)), True)


def _describe(error: Exception) -> dict[str, Any]:
    frames = []
    trace = error.__traceback__
    while trace is not None:
        frames.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno))
        trace = trace.tb_next
    ours = isinstance(error, VLMLensError)
    return {"kind": type(error).__name__, "ours": ours, "message": str(error), "frames": frames}
