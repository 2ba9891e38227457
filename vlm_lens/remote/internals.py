"""All that we use of nnsight's and cloudpickle's private names. pyproject.toml caps both versions for its sake."""

from __future__ import annotations

from types import CellType, CodeType, FunctionType
from typing import Any

from cloudpickle.cloudpickle import _dynamic_class_reduce
from nnsight.intervention.serialization import _fill, _lambda_source, _load_function
from nnsight.tracing.tracer import _saves

saved_ids = _saves  # gives the ids of what `.save()` has marked; a server finds it by its own name


def read_lambda(code: CodeType) -> str:
    """The lambda's own text, out of a line that may hold several."""
    cells = tuple(CellType() for _ in code.co_freevars)
    return str(_lambda_source(FunctionType(code, {}, closure=cells)))


def reduce_function(function: FunctionType, text: str, line: int, names: dict[str, Any]) -> tuple[Any, ...]:
    """For a pickler: the server's nnsight compiles `text`, with `names` as its globals and no annotations."""
    code = function.__code__
    defaults = (function.__defaults__, function.__kwdefaults__)
    arguments = (text, code.co_name, *defaults, None, code.co_filename, line)
    return (_load_function, arguments, names, None, None, _fill)


def reduce_class(kind: type) -> tuple[Any, ...]:
    """For a pickler: the class by value, though its module can be imported here."""
    make, arguments, state, *rest = _dynamic_class_reduce(kind)
    # Without its tracking id, a class that is rebuilt in this process can't overwrite the original.
    return (make, (*arguments[:-2], None, arguments[-1]), state, *rest)


def list_persistent_objects(traced: Any) -> Any:
    """What a request names by an id and doesn't carry: the model's modules and its processor."""
    return traced._remoteable_persistent_objects()
