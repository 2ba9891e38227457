"""The training config: a YAML file, checked in full before anything loads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from vlm_lens.data.paths import locate
from vlm_lens.data.text import read_lines
from vlm_lens.errors import InputError
from vlm_lens.storage.atomic import PathLike

SHIPPED = Path(__file__).parent / "configs"
Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Found = Annotated[Path, AfterValidator(locate)]
_SCALAR = re.compile(r"[Tt]rue|[Ff]alse|(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
REMARK = re.compile(r"notes?|comments?|description|(x-|_).*", re.IGNORECASE)


def _unquoted(settings: Any) -> Any:
    """TrainingArguments checks no types, and would take "false" for true."""
    if not isinstance(settings, dict):
        return {} if settings is None else settings
    quoted = {
        key: _yaml(value, str(key))
        for key, value in settings.items()
        if isinstance(value, str)
        and _SCALAR.fullmatch(value)
        and not str(key).endswith(("name", "dir", "id"))
    }
    return settings | quoted


class Section(BaseModel):
    """Any unknown key but a remark is refused: a misspelt setting would otherwise do nothing."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_remarks(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if not REMARK.fullmatch(str(key))}


class Rates(Section):
    """A part whose rate is 0 is frozen. `connector` is all that the paradigm adds, gated blocks included."""

    encoder: Rate = 0
    connector: Rate = 0
    language_model: Rate = 0


class Stage(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w-]*$")]
    data: Found
    images: Found | None = None
    exclude_sources: list[str] = []
    learning_rates: Rates
    batch_size: Count = 256  # over all processes and accumulated steps
    device_batch_size: Count | None = None
    epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    steps: Count | None = None  # in place of `epochs`
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    max_tiles: Count = 1

    @model_validator(mode="after")
    def _require_a_rate(self) -> Self:
        if not any(self.learning_rates.model_dump().values()):
            raise ValueError(f"the stage {self.name!r} has no learning rate above 0.")
        return self


class Recipe(Section):
    variant: Annotated[str, AfterValidator(str.lower)] = "in-ct"
    encoder: str
    language_model: str
    feature_layer: int = -2
    out: Path
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    max_length: Count = 2048
    in_memory: bool = False
    stages: Annotated[list[Stage], Field(min_length=1)]
    trainer: Annotated[dict[str, Any], BeforeValidator(_unquoted)] = {}  # for transformers' TrainingArguments

    @model_validator(mode="after")
    def _require_own_names(self) -> Self:
        if len({"model", *(stage.name.lower() for stage in self.stages)}) <= len(self.stages):
            raise ValueError("each stage needs a name of its own, other than 'model'.")
        return self


def read_recipe(config: PathLike | Mapping[str, Any], changes: Iterable[str] = ()) -> Recipe:
    """A file, a shipped config's name or a mapping. `changes` are such as "stages.0.steps=10"."""
    name = "The config" if isinstance(config, Mapping) else str(config)
    fields = _plain(config) if isinstance(config, Mapping) else _read(config)
    for change in changes:
        _change(fields, change)
    try:
        recipe = Recipe.model_validate(fields)
    except ValidationError as error:
        lines = "".join(
            f"\n  {'.'.join(map(str, e['loc'])) or 'all'}: {e['msg']}" for e in error.errors()[:10]
        )
        extra = any(e["type"] == "extra_forbidden" for e in error.errors())
        hint = "\nCheck the spelling. Keys of your own may start with x-." if extra else ""
        raise InputError(f"{name} can't be used:{lines}{hint}") from None
    recipe.out = Path(str(recipe.out).replace("{variant}", recipe.variant)).expanduser()
    return recipe


def _plain(value: Any) -> Any:
    """A copy in which nothing is shared, so that one change can't reach two places."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read(config: PathLike) -> Any:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = locate(config) if locate(config).is_file() else shipped.get(str(config))
    if path is None:
        raise InputError(f"No config at {config}. Give a YAML file, or one of {', '.join(shipped)}.")
    return _yaml("\n".join(read_lines(path)), str(path))


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads 1e-3 as a number, which plain YAML 1.1 doesn't, and refuses a key given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[\d.]*\d[eE][-+]?\d+$"), "0123456789.")


def _yaml(text: str, where: str) -> Any:
    try:
        return _plain(yaml.load(text, _Loader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where} isn't valid YAML: {' '.join(str(error).split())}") from None


def _change(fields: Any, change: str) -> None:
    path, equals, value = change.partition("=")
    *outer, last = [int(key) if key.isdecimal() else key for key in path.split(".")]
    try:
        if not equals:
            raise LookupError
        for key in outer:
            fields = fields.setdefault(key, {}) if isinstance(fields, dict) else fields[key]
        fields[last] = _yaml(value, change)
    except (LookupError, TypeError):
        raise InputError(f"Can't apply {change!r}. Write such as stages.0.steps=10.") from None
