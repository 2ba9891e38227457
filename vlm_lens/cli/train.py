"""`vlm-lens train`, `small-study` and `export-language-model`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlm_lens.cli import options
from vlm_lens.errors import InputError


def train(
    config: Annotated[str, Argument(help="A YAML file, or a shipped config: small, paper-0.5b, paper-3b...")],
    variant: Annotated[str | None, Option(help="in-ct, lw-gc, lw-gc-4, lw-at or hybrid.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder, in place of the config's.")] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", help="Replace a setting, such as stages.0.steps=10. May be repeated."),
    ] = None,
) -> None:
    """Train a reference model. The same command resumes an interrupted run."""
    import json

    from vlm_lens.paradigms.training.recipe import read_recipe

    named = {"variant": variant, "out": out and str(out)}
    changes = [*(changes or ()), *(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in named.items() if v)]
    read_recipe(config, changes)  # a slip in the config shouldn't wait for torch to load

    from vlm_lens.paradigms.training import trainer

    print(f"The model is in {trainer.train(config, changes)}")


def small_study(
    out: Annotated[Path, Option(help="The folder for pictures, models, findings.csv and a page a seed.")],
    seeds: Annotated[str, Option(help="Whole numbers, with commas between.")] = "0",
    steps: Annotated[int | None, Option(min=1, help="Steps in the second stage, for a quicker look.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train five small variants alike on generated questions, score them and probe them."""
    if not all(seed.strip().isdecimal() for seed in seeds.split(",")):
        raise InputError(f"--seeds takes whole numbers such as 0,1,2, not {seeds!r}.")
    from vlm_lens.paradigms.studies import study

    table = study.small_study(out, [int(seed) for seed in seeds.split(",")], steps=steps, overwrite=overwrite)
    scores = table.filter(regex="^(variant|accuracy|control)").groupby("variant", sort=False).mean()
    print(
        scores.T.round(3).to_string(),
        f"Wrote {out / 'findings.csv'}, and index.html in each seed's folder",
        sep="\n",
    )


def export_language_model(
    model: Annotated[Path, Argument(help="A reference model's folder.")],
    out: Annotated[Path, Option(help="A new folder.")],
) -> None:
    """Save a reference model's language model alone, as lm-eval takes it."""
    from vlm_lens.paradigms.training.building import save_language_model

    save_language_model(model, out)
    print(f"Wrote {out}")
