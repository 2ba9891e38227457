"""What a sweep does beside the model: one clean pass, then a pass for each variant of its edits.

Attribution patching needs the clean pass alone: an edit's effect is taken as gradient . (edited - clean).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlm_lens.adapters.tokens import Patches, Tokens
from vlm_lens.engine.context import Context
from vlm_lens.engine.forward_pass import Pass, edited
from vlm_lens.engine.head import Head
from vlm_lens.engine.plan import Plan, Reader, States
from vlm_lens.engine.reducers import Measuring, answer_log_probability
from vlm_lens.errors import InputError

NO_PATCH = -2  # the variant that edits nothing
PLACES = ("image", "frame", "overview")
# Runs a stage, by its number, on a copy of the sample for each of these scratch dicts.
RunStage = Callable[[int, list[dict[str, Any]]], States]


class Varied:
    """An edit at some strength, held to the one patch that the sample's scratch names, if it names one."""

    def __init__(self, name: str, apply: Callable[..., Tensor], strength: float, space: str | None) -> None:
        self.name = name
        self.apply = apply
        self.strength = strength
        self.space = space

    def __call__(self, x: Float[Tensor, "token ..."], ctx: Context) -> Float[Tensor, "token ..."]:
        new = edited(self.name, self.apply, x.clone(), ctx)
        new = new if self.strength == 1 else x + self.strength * (new - x)
        if "idle" in ctx.scratch:  # an edit may be idle at some sites, so the sweep judges this over all
            ctx.scratch["idle"].append(ctx.idle)
            ctx.idle = None
        if (patch := ctx.scratch.get("patch")) is None:
            return new
        return torch.where((self.owners(ctx) == patch).to(x.device).view(-1, *[1] * (x.ndim - 1)), new, x)

    def owners(self, ctx: Context) -> Int[Tensor, " token"]:
        """The swept patch that each row belongs to, or -1."""
        patches = ctx.sample.patches[self.space or "visual"]
        number = torch.where(patches.used, patches.used.cumsum(0) - 1, -1)
        return torch.where((own := ctx.owners(self.space or "visual")) >= 0, number[own], -1)


class Score(Measuring):
    """The objective. Without a forced answer it keeps to the token that the clean pass found likeliest."""

    reduce = "none"

    def __init__(self, sites: str, objective: Any, own_answers: bool) -> None:
        self.sites = sites
        self.given = objective
        self.own_answers = own_answers  # the samples', not the call's

    def read(self, final: Float[Tensor, "pos d"], ctx: Context) -> dict[str, Tensor]:
        clean = "token_id" not in ctx.scratch
        if self.given is not None:
            if clean and self.own_answers:
                self._refuse_reading_past(final, ctx)
            return {"baseline": self._objective(final, ctx), "token_id": torch.tensor(-1)}
        logits = ctx.unembed(final[ctx.sample.predicting])
        token = -1 if ctx.sample.forced else int(ctx.scratch.get("token_id", logits.argmax()))
        fields = {
            "baseline": answer_log_probability(logits, ctx.sample, token),
            "token_id": torch.tensor(token),
        }
        return {**fields, **_first_tokens(logits[0], ctx)} if clean and ctx.sample.forced else fields

    def _objective(self, final: Float[Tensor, "pos d"], ctx: Context) -> Float[Tensor, ""]:
        value = torch.as_tensor(self.given(final, ctx))
        if value.numel() != 1 or not value.isfinite():
            raise InputError(f"A sweep's objective must be one finite number, but it gave {value!r:.80}.")
        return value.reshape(())

    def _refuse_reading_past(self, final: Float[Tensor, "pos d"], ctx: Context) -> None:
        """An objective that reads `final[-1]` means the next token, and a gold answer would move that."""
        changed = torch.cat([final[:-1], final[-1:].roll(1, -1) * 2])
        if ctx.sample.forced and self._objective(changed, ctx) != self._objective(final.clone(), ctx):
            raise InputError(
                f"The objective reads the last position, which in {ctx.sample_id} comes after the sample's answer. "
                'Read final[ctx.sample.last], which predicts the reply, or pass answer="" to leave answers out.'
            )

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        return dict(readings[self.sites])


def _first_tokens(logits: Float[Tensor, " vocab"], ctx: Context) -> dict[str, Tensor]:
    """The log-probability of the answer's first token, and the likeliest other way to begin the same answer."""
    scores = logits.log_softmax(-1).cpu()
    first = int(ctx.sample.ids[ctx.sample.last + 1])
    others = torch.tensor(ctx.sample.respellings or [first])
    respelt = others[scores[others].argmax()]
    return {"first": scores[first], "respelt": scores[respelt], "respelt_id": respelt}


class EditEffect(Measuring):
    """For each site and patch: with gradients the edit's first-order effect, and without, its size."""

    reduce = "none"
    sees_padding = True

    def __init__(self, edit: Varied, sites: Any, tokens: Any, needs_grad: bool, objective: Any) -> None:
        self.edit = edit
        self.sites = sites
        self.tokens = tokens
        self.needs_grad = needs_grad
        self.given = objective

    def objective(self, final: Float[Tensor, "pos d"], ctx: Context) -> Tensor:
        return (
            torch.as_tensor(self.given(final, ctx)) if self.given else Measuring.objective(self, final, ctx)
        )

    def read(self, x: Float[Tensor, "token ..."], ctx: Context) -> tuple[Tensor, str | None]:
        change = self.edit(x, ctx) - x
        by_token = (change.abs() if ctx.grad is None else change * ctx.grad).flatten(1).sum(-1).cpu()
        if self.edit.space is None:
            return by_token.sum()[None], ctx.idle
        owners = self.edit.owners(ctx)
        count = int(ctx.sample.patches[self.edit.space].used.sum())
        if not (owners >= 0).any():
            raise InputError(f"The edit {self.edit.name!r} has no visual token at {ctx.site}. Use by='site'.")
        return by_token.new_zeros(count).index_add(0, owners[owners >= 0], by_token[owners >= 0]), ctx.idle

    def measure(self, readings: dict[str, Any], ctx: Context) -> dict[str, Tensor]:
        _require_work(self.edit.name, [idle for _, idle in readings.values()], ctx.sample_id)
        return {site: value for site, (value, _) in readings.items()}


class SweepPlan(Plan):
    """`stages[0]` is the clean pass. `cells` has (edit, column, sites) for each entry of the edit-by-site table.

    In an exact sweep, stage i + 1 applies cell i. `space` is that of the swept patches, or None.
    """

    def __init__(
        self, stages: list[Plan], cells: list[tuple[int, int, list[str]]], space: str | None, batch_size: int
    ) -> None:
        clean = stages[0]
        score = clean.readers["score"].reducer
        Plan.__init__(self, {"sweep": Reader(score, [])}, [], [], clean.final)
        self.stages = stages
        self.cells = cells
        self.space = space
        self.batch_size = batch_size
        self.needs_grad = clean.needs_grad
        self.sums_spellings = isinstance(score, Score) and score.given is None

    @property
    def defining(self) -> Any:
        return [self.stages, self.cells, self.space]

    def sweep(
        self,
        follow: Callable[[Pass, States], None],
        head: Head,
        sample: Tokens,
        states: States,
        tell: Callable[[str], Any],
    ) -> None:
        """Adds the sample to `states` at once, with NaN for the effects that are then filled in one by one.

        `follow` is the runner's part: it puts a pass through the model, and finishes it into the given states.
        """

        def run(stage: int, scratch: list[dict[str, Any]]) -> States:
            found: States = {}
            follow(Pass(self.stages[stage], [sample] * len(scratch), head, scratch), found)
            return found

        if self.space and not sample.sizes:
            raise InputError(f"{sample.id} has no photo, so it has no patches to sweep.")
        sample.swept = self.sums_spellings
        clean = {name: groups[None][0][1] for name, groups in run(0, [{}]).items()}
        patches = sample.patches[self.space] if self.space else Patches(1)
        patches = patches[patches.used]
        score = clean["score"]
        shape = [1 + max(cell[0] for cell in self.cells), 1 + max(cell[1] for cell in self.cells)]
        effect = (
            torch.full((*shape, len(patches)), torch.nan) if sample.begun is None else sample.begun.clone()
        )
        places = {"boxes": patches.boxes, **{name: getattr(patches, name).long() for name in PLACES}}
        entry = (sample.id, {"effect": effect, **score, **places})
        states.setdefault("sweep", {}).setdefault(None, []).append(entry)
        idle: dict[int, list[str | None]] = {}
        for stage, (edit, column, sites) in enumerate(self.cells, 1):
            status = f"{stage} of {len(self.cells)}: {sites[0]}"
            if self.needs_grad or self.space:
                change = torch.stack([clean[str(edit)][site] for site in sites]).sum(0)
            if self.needs_grad:
                effect[edit, column] = change
            elif self.space:
                effect[edit, column, change == 0] = 0  # no need to run what changes nothing
                waiting = effect[edit, column].isnan().nonzero()[:, 0].tolist()
                for patch, value in self._each_patch(run, stage, waiting, score):
                    effect[edit, column, patch] = value
                    tell(f"{status}, patch {patch + 1} of {len(patches)}")
            elif not effect[edit, column].isnan().any():
                idle.setdefault(edit, []).append(None)
            else:
                tell(status)
                reasons = idle.setdefault(edit, [])
                effect[edit, column] = _scores(run, stage, [None], score, reasons) - score["baseline"]
                if stage == len(self.cells) or self.cells[stage][0] != edit:
                    _require_work(self.stages[stage].edits[-1].name, reasons, sample.id)

    def _each_patch(
        self, run: RunStage, stage: int, patches: list[int], clean: Any
    ) -> Iterator[tuple[int, Tensor]]:
        size = min(self.batch_size, len(patches))
        baseline = clean["baseline"]
        # Rounding depends on a batch's shape, so all are full, and the first row measures the baseline again.
        waiting = [NO_PATCH, *patches] if size > 1 else patches
        for start in range(0, len(waiting), max(size, 1)):
            chunk = waiting[start : start + size]
            scores = _scores(run, stage, chunk + [NO_PATCH] * (size - len(chunk)), clean, [])
            for patch, score in zip(chunk, scores, strict=False):
                if patch == NO_PATCH:
                    baseline = score
                else:
                    yield patch, score - baseline


def _require_work(name: str, reasons: list[str | None], sample: str) -> None:
    if all(reasons):
        raise InputError(f"The edit {name!r} did nothing for {sample}: {reasons[0]}")


def _scores(
    run: RunStage, stage: int, patches: list[Any], clean: Any, idle: list[Any]
) -> Float[Tensor, " variant"]:
    states = run(stage, [{"patch": patch, "token_id": clean["token_id"], "idle": idle} for patch in patches])
    return torch.stack([fields["baseline"] for _, fields in states["score"][None]])
