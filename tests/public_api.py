"""The public names, signatures, commands and flags. `make record-api` adds new ones to public_api.json."""

import ast
import dataclasses
import inspect
import json
import pkgutil
import sys
import textwrap
from itertools import takewhile
from pathlib import Path

import typer

import vlm_lens
from vlm_lens.cli import app

SNAPSHOT = Path(__file__).with_suffix(".json")
# Not exported, but the manual names them or exported functions return them.
ALSO_PUBLIC = [
    "adapters.blocks",
    "adapters.geometry",
    "adapters.site.Site",
    "adapters.sites.Sites",
    "adapters.tokens.Patches",
    "concepts.apply.Detections",
    "concepts.presets.Preset",
    "data.patches.PatchLabels",
    "model.probing.FunctionProbe",
    "model.probing.ProbeHooks",
    "remote.estimate.Estimate",
    "stats.search.exact.Detectors",
    "testing.oracle.box_errors",
    "testing.report.Report",
    "viz.look.LookPage",
]


def surface():
    """{name: its parameters, as Python writes them; or None if it isn't called}."""
    found = dict(describe("vl", vlm_lens))
    for name in ALSO_PUBLIC:
        found.update(describe(f"vlm_lens.{name}", pkgutil.resolve_name(f"vlm_lens.{name}")))
    program = typer.main.get_command(app)
    found["vlm-lens"] = flags(program)
    for name, command in program.commands.items():
        found[f"vlm-lens {name}"] = flags(command)
    return found


def describe(name, value):
    yield name, parameters(value) if inspect.isclass(value) or inspect.isroutine(value) else None
    if inspect.ismodule(value):
        for member in getattr(value, "__all__", None) or defined_in(value):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        for member in members(value):
            method = getattr(value, member, None)
            is_method = inspect.isfunction(method) or inspect.ismethod(method)
            yield f"{name}.{member}", parameters(method) if is_method else None


def defined_in(module):
    statements = ast.parse(inspect.getsource(module)).body
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
    return [name for name in vars(module) if not name.startswith("_") and name not in imported]


def members(kind):
    """Methods, fields, and attributes set on self, of the class and of its bases in this package."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("vlm_lens"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        names.add(node.attr)
    operators = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__", "__enter__"}
    return sorted(name for name in names if not name.startswith("_") or name in operators)


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a class with a built-in's constructor
        return []
    written = []
    for each in found:
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            written.append("*args" if each.kind is each.VAR_POSITIONAL else "**kwargs")
        elif each.name != "self":
            written.append(each.name if each.default is each.empty else f"{each.name}={plain(each.default)}")
    return written


def plain(default):
    """Text that is the same in every process, and when a dataclass gains a field."""
    if inspect.isroutine(default):
        return default.__name__
    if isinstance(default, Path):
        return repr(default.as_posix())
    return f"{type(default).__name__}()" if dataclasses.is_dataclass(default) else repr(default)


def flags(command):
    """A command's arguments, then its options as if they were keywords."""
    arguments, options = [], []
    for each in command.params:
        default = "" if each.required else f"={plain(each.default)}"
        if each.param_type_name == "argument":
            arguments.append(each.name + default)
        else:
            options += [flag + default for flag in (*each.opts, *each.secondary_opts)]
    return [*arguments, "*", *options]


def breaks(old, new):
    """What would stop a script that was written against `old`, or change what it does."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif (before is None) != (new[name] is None):
            yield f"{name} {'is now' if before is None else 'is no longer'} a function or class"
        elif before is not None and not accepts_the_same_calls(before, new[name]):
            yield f"{name}({', '.join(before)}) is now ({', '.join(new[name])})"


def accepts_the_same_calls(before, after):
    def bare(texts):
        return [text.partition("=")[0] for text in texts]

    was, now = (list(takewhile(lambda name: name[0] != "*", bare(texts))) for texts in (before, after))
    in_place = now == was if "*args" in before else now[: len(was)] == was
    # A required parameter may gain a default, but a default may not change.
    kept = all(text in after or text in bare(after) for text in before if text != "*")
    optional = all("=" in text or text[0] == "*" or text in before for text in after)
    return in_place and kept and optional


def recorded():
    return json.loads(SNAPSHOT.read_text(encoding="utf-8"))


def record():
    new = surface()
    if broken := list(breaks(recorded(), new)):
        sys.exit(
            "\n".join([*broken, f"Restore these. For a break that is meant, edit {SNAPSHOT.name} by hand."])
        )
    lines = (f"{json.dumps(name)}: {json.dumps(new[name])}" for name in sorted(new))
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    record()
