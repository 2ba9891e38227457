"""The check before sending, and our own travelling modules held to it."""

import ast
import importlib
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
import zstandard
from jaxtyping import Float
from nnsight.intervention.serialization import loads

import vlm_lens as vl
from vlm_lens.errors import TravelError
from vlm_lens.remote.shipping import serialise
from vlm_lens.storage.fingerprints import fingerprint

PACKAGE = Path(vl.__file__).parent
PLACES = [
    "engine/*.py",
    "stats/**/*.py",
    "**/on_server/*.py",
    "**/on_server.py",
    "adapters/site.py",
    "adapters/tokens.py",
]
FILES = {path for place in PLACES for path in PACKAGE.glob(place)}
NAMES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in FILES
}
# The list of lazy names, and the loops that only a local CPU gets.
TRAVELLING = sorted(NAMES - {"vlm_lens.stats", "vlm_lens.stats.search.fused"})
seen, total = [], torch.zeros(1)


def dumps(value):
    return zstandard.decompress(serialise(value))


@dataclass
class Options:
    scale: float = 2


class Child(dict):
    def read(self):
        return super().copy()


class Hoarder:
    def read(self, x, ctx):
        self._cache = x
        self.seen[ctx.site].append(x)


class Hook:
    def __call__(self, x):
        return self.note(x)

    def note(self, x):
        self.last = x


def counts():
    calls = 0

    def probe(x):
        nonlocal calls
        calls += 1

    return probe


def imports_us(x):
    from vlm_lens.stats import cka

    return cka(x, x)


def helper(x):
    return pd.Series(x)


@pytest.mark.parametrize(
    ("code", "line", "reason"),
    [
        (Child(), "return super().copy()", "Name the base class"),
        (Hoarder(), "self.seen[ctx.site].append(x)", "Keep it in the state"),
        (Hook(), "self.last = x", "Keep it in the state"),
        (counts(), "nonlocal calls", "would be lost"),
        (imports_us, "from vlm_lens.stats import cka", "at the top"),
        (lambda x: helper(x), "return pd.Series(x)", "needs pandas"),
        (lambda x: Options().scale, "Options().scale", "dataclass"),
        (Options(), "@dataclass", "dataclass"),
        (lambda x: seen.append(x), "seen.append(x)", "would be lost"),
        (lambda x: total.add_(x), "total.add_(x)", "would be lost"),
        (lambda x: x.register_forward_hook(print), "x.register_forward_hook(print)", "never calls"),
    ],
)
def test_the_line_that_cannot_travel_is_named(code, line, reason):
    with pytest.raises(TravelError, match=reason) as caught:
        dumps(code)
    where, text = str(caught.value).splitlines()[:2]
    assert __file__ in where and line in text
    assert line in Path(__file__).read_text().splitlines()[int(where.rpartition(" ")[2]) - 1]


def test_the_model_and_open_files_stay_here(gemma):
    with pytest.raises(TravelError, match="uses the model"):
        dumps(lambda x: gemma.tokenizer)
    with Path(__file__).open("rb") as file, pytest.raises(TravelError, match="can't go to a server"):
        dumps([file])


def test_ordinary_code_travels_without_its_package():
    @torch.no_grad()
    def probe(x: Float[torch.Tensor, "token d"]):
        text: Float[torch.Tensor, ""] = """two
        lines"""
        return float(vl.stats.cka(x, x.square())), text

    data = dumps(probe)
    assert b"jaxtyping" not in data and len(data) < 20_000
    x = torch.arange(12.0).view(4, 3)
    assert loads(data)(x) == probe(x)


def test_decorators_and_annotations_stay_here():
    @vl.probe("blocks.0.hook_visual")
    def probe(x, ctx: vl.Context) -> vl.Result:
        return vl.stats.cka(x, x)

    assert b"FunctionProbe" not in dumps(probe.reducer(None).function)


def test_a_fingerprint_is_the_same_once_its_classes_have_been_pickled():
    class Plain:
        pass

    first = fingerprint(Plain)
    dumps(Plain())
    assert fingerprint(Plain) == first


def test_a_fingerprint_follows_values_and_not_their_identity():
    def probe(names, weights):
        return lambda x: (names, weights)

    first = fingerprint(probe({"a", "b"}, torch.ones(2)))
    assert first == fingerprint(probe({"b", "".join("a")}, torch.ones(4)[:2]))
    assert first != fingerprint(probe({"a", "b"}, torch.tensor([1.0, 2.0])))


@pytest.mark.parametrize("name", TRAVELLING)
def test_our_travelling_modules_pass_the_check(name):
    module = importlib.import_module(name)
    own = [x for x in vars(module).values() if getattr(x, "__module__", None) == name and callable(x)]
    sent = dumps([x for x in own if x is not vl.stats.best_detectors])  # which picks those local loops
    sources = {path for path in PACKAGE.rglob("*.py") if str(path).encode() in sent}
    assert sources <= {*FILES, PACKAGE / "errors.py", PACKAGE / "adapters/sites.py"}  # for an edit's repr
    imported = [
        alias.name if isinstance(node, ast.Import) else node.module
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[name])))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    # jaxtyping is only for annotations, which stay here.
    allowed = {"torch", "math", "collections", "time", "typing", "einops", "jaxtyping", "__future__"}
    assert {one.partition(".")[0] for one in imported} <= {*allowed, "vlm_lens"}


def test_a_file_that_changed_since_its_import_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "edited.py").write_text(
        "def same(x):\n    return x\ndef changed(x):\n    return x + 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited")
    path.write_text(path.read_text().replace("+", "-"))
    assert loads(dumps(module.same))(3) == 3
    with pytest.raises(TravelError, match="has changed since"):
        dumps(module.changed)
