"""Reads a function's source, which a server gets in place of compiled code, and names any line that can't run there."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil
from cloudpickle import list_registry_pickle_by_value
from torch import Tensor

from vlm_lens.errors import TravelError
from vlm_lens.remote.internals import read_lambda

# What every server has. Older ones allow only a few of these: torch, einops, math, collections and typing.
ON_SERVER = frozenset({"torch", "einops", "numpy", "nnsight", "cloudpickle", *sys.stdlib_module_names})
# Methods that change their owner: those of Python's containers, and torch's, which end in one underscore.
IN_PLACE = re.compile(r"append|extend|insert|add|update|setdefault|pop|clear|remove|[a-z]\w*[^_]_")
CALLED = ("read", "update", "measure", "objective", "apply", "forward", "__call__")
TORCH_HOOKS = frozenset({"register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"})
SUSPECTS = (
    ast.Call
    | ast.Nonlocal
    | ast.Global
    | ast.Import
    | ast.ImportFrom
    | ast.Attribute
    | ast.Subscript
    | ast.Name
)
LOST = "changes `{}` on the server only, so the change would be lost. Return the value instead"


def on_server(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ON_SERVER


def is_foreign(module: str | None) -> bool:
    """An installed package that the server may lack. The user's own files, and ours, travel as source."""
    root = (module or "").partition(".")[0]
    if on_server(root) or root in ("vlm_lens", "__main__", *list_registry_pickle_by_value()):
        return False
    path = getattr(sys.modules.get(root), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path


class Source:
    """A function's text, and the outside values that it names. Making one checks that it can travel."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.code = function.__code__
        self.text, self.line = read_text(self.code)
        self.tree, suspects = _parsed(self.text)
        cells = zip(self.code.co_freevars, function.__closure__ or (), strict=True)
        # The compiled code knows what is truly looked up: no annotation, decorator or default is.
        known = function.__globals__
        self.names = {name: known[name] for name in _global_names(self.code) if name in known}
        self.names |= {name: cell.cell_contents for name, cell in cells if _filled(cell)}
        for node in suspects:
            if problem := self._problem(node):
                raise self.refuse(node, problem)

    def attributes(self, name: str) -> Iterator[tuple[ast.AST, list[str]]]:
        """Each use of a name, with the attributes that follow it: `vl.stats.cka` gives ["stats", "cka"]."""
        parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and node.id == name:
                chain = []
                outer = parents[node]
                while isinstance(outer, ast.Attribute):
                    chain.append(outer.attr)
                    outer = parents[outer]
                yield node, chain

    def refuse(self, node: ast.AST, problem: str) -> TravelError:
        line = self.line + getattr(node, "lineno", 1) - 1
        return TravelError(f"{quote(self.code.co_filename, line)}\nThis can't run on a server: it {problem}.")

    def _problem(self, node: ast.AST) -> str | None:
        match node:
            case ast.Call(func=ast.Name(id="super"), args=[]):
                return "calls super() without arguments. Name the base class: Base.method(self, ...)"
            case ast.Nonlocal(names=[name, *_]) | ast.Global(names=[name, *_]):
                return LOST.format(name)
            case ast.Import(names=aliases) if not all(on_server(alias.name) for alias in aliases):
                return "imports what the server lacks. Import it at the top of the file or cell instead"
            case ast.ImportFrom(module=module, level=level) if level or not on_server(module):
                return "imports what the server lacks. Import it at the top of the file or cell instead"
            case ast.Attribute(attr=name) if name in TORCH_HOOKS:
                return "adds a torch hook, which a sandbox never calls. Use a probe or an edit at that site"
            case ast.Name(id=name) if name in self.names:
                return _unfit(self.names[name])
        root = _changed(node).partition(".")[0]
        if root not in self.names or isinstance(self.names[root], ModuleType):
            return None
        is_arithmetic = isinstance(self.names[root], Tensor) and ast.unparse(node).startswith(f"{root}.add(")
        return None if is_arithmetic else LOST.format(root)


def _changed(node: ast.AST) -> str:
    """What an assignment or a call changes in place, as "name" or "name.attribute"; else ""."""
    match node:
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            target: ast.AST = node
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if IN_PLACE.fullmatch(method):
            target = owner
        case _:
            return ""
    attribute = ""
    while isinstance(target, ast.Subscript | ast.Attribute):
        if isinstance(target, ast.Attribute):
            attribute = f".{target.attr}"
        target = target.value
    return target.id + attribute if isinstance(target, ast.Name) else ""


def check_methods(kind: type, called: tuple[str, ...] = CALLED) -> None:
    """For an object of the user's that is sent: it mustn't keep results on itself, as the server has a copy."""
    waiting = list(called)
    seen = set(called)
    while waiting:
        method = inspect.getattr_static(kind, waiting.pop(), None)
        if not isinstance(method, FunctionType) or method.__module__.startswith("vlm_lens."):
            continue
        if on_server(method.__module__):
            continue
        source = Source(method)
        for node in ast.walk(source.tree):
            if (name := _changed(node)).startswith("self.") and not name.startswith("self._"):
                advice = "Keep it in the state, or if it is only a cache, begin its name with _"
                raise source.refuse(node, f"changes `{name}` on the server's copy only. {advice}")
        helpers = {chain[0] for _, chain in source.attributes("self") if chain} - seen
        waiting += helpers
        seen |= helpers


def check_class(kind: type) -> None:
    if is_foreign(kind.__module__):
        problem = _needs(kind.__module__)
    elif hasattr(kind, "__dataclass_fields__") or hasattr(kind, "_fields"):
        problem = (
            "is a dataclass or named tuple, whose generated code can crash another Python. Use a plain class"
        )
    else:
        return
    try:
        where = quote(inspect.getsourcefile(kind) or "", inspect.getsourcelines(kind)[1]) + "\n"
    except (OSError, TypeError):  # as for any class in a notebook
        where = ""
    raise TravelError(f"{where}The class {kind.__qualname__} can't go to a server: it {problem}.")


def quote(filename: str, line: int) -> str:
    return f'File "{filename}", line {line}\n    {linecache.getline(filename, line).strip()}'


def _unfit(value: Any) -> str | None:
    kind = value if isinstance(value, type | FunctionType) else type(value)
    module = value.__name__ if isinstance(value, ModuleType) else kind.__module__
    if hasattr(value, "hf_model"):
        return "uses the model, which stays here. `ctx` has unembed, unembed_rows and the token ids"
    if is_foreign(module):
        return _needs(module)
    if hasattr(kind, "__dataclass_fields__") and not on_server(module):
        return f"uses the dataclass {kind.__name__}, whose generated code can crash another Python. Use a plain class"
    return None


def _needs(module: str) -> str:
    return (
        f"needs {module.partition('.')[0]}, which the server may lack. Use torch, or move this step to the "
        "probe's `present`. If the package is plain Python of your own, pass it to nnsight.register"
    )


@lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[ast.AST, list[ast.AST]]:
    """The tree, and its nodes of the kinds that `Source._problem` looks at. Every job asks again."""
    tree = ast.parse(text)
    # Decorators, defaults and annotations have been evaluated here, or never are.
    functions = (ast.FunctionDef, ast.Lambda, ast.AsyncFunctionDef)
    own = next(node for node in ast.walk(tree) if isinstance(node, functions))
    own.args.defaults = []
    own.args.kw_defaults = []
    vars(own).pop("decorator_list", None)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            vars(node).pop(field, None)
    return tree, [node for node in ast.walk(tree) if isinstance(node, SUSPECTS)]


@lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> list[str]:
    steps = (step for inner in _within(code) for step in dis.get_instructions(inner))
    return sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")})


def _filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def read_text(code: CodeType) -> tuple[str, int]:
    """With its first line's number. It is read once, so editing a file doesn't disturb a run under way."""
    return _read_text(code, code.co_filename)  # code from two files may be equal


@lru_cache(maxsize=4096)
def _read_text(code: CodeType, filename: str) -> tuple[str, int]:
    if _is_stale(code, Path(filename)):
        raise TravelError(
            f"{filename} has changed since {code.co_name} was imported, so a server would run other code than "
            "you hold. Reload the module, or restart Python."
        )
    try:
        lines, start = inspect.getsourcelines(code)
        if code.co_name == "<lambda>":
            return read_lambda(code), start
    except (OSError, TypeError):
        raise TravelError(
            f"The function {code.co_qualname} can't go to a server: Python has no source for it. Define it in a "
            "file or a notebook cell."
        ) from None
    # Dedenting would reach into strings of several lines, so an indent is kept, under a block of its own.
    if lines[0][0].isspace():
        return "".join(["if True:\n", *lines]), start - 1
    return "".join(lines), start


def _is_stale(code: CodeType, path: Path) -> bool:
    # Jupyter's debugger writes cells out as files, with their magics.
    if "ipykernel" in path.parent.name or not path.is_file():
        return False
    if path.stat().st_mtime < psutil.Process().create_time():
        return False
    try:
        now = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    except SyntaxError:
        return True
    return code not in _within(now)


def _within(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function and class inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _within(inner)
