"""What holds for all of the top-level probes/ and hooks/: public names, their READMEs, and nnsight."""

import ast
import os
import re
from pathlib import Path

import pytest
from example_cases import FILES, ROOT, assert_examples_agree
from public_api import surface
from remote_cases import saved_tiny

import vlm_lens as vl

LIBRARIES = {"__future__", "collections", "einops", "jaxtyping", "math", "torch", "typing"}
PUBLIC = surface()
CLASSES = {"vl": "vl", "model": "vl.HookedVLM", "ctx": "vl.Context"}  # by the names that the examples use
pytestmark = pytest.mark.filterwarnings("ignore:.*NaN")  # a sliding window may see none of the photo


def trespasses(source):
    """Imports and attributes that the public interface doesn't have."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.split(".")[0] not in LIBRARIES and name.replace("vlm_lens", "vl") not in PUBLIC:
                    yield name
        elif isinstance(node, ast.Attribute):
            start, _, rest = (name := ast.unparse(node)).partition(".")
            checked = start in CLASSES and (start == "vl" or rest.isidentifier()) and "(" not in rest
            member = f"{CLASSES.get(start)}.{rest}"
            is_constant = member.rpartition(".")[0] == "vl.ROLES"
            if node.attr.startswith("_") or (checked and member not in PUBLIC and not is_constant):
                yield name


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_example_uses_only_public_names_and_is_listed(path):
    assert list(trespasses(path.read_text())) == []
    assert f"]({path.name})" in path.with_name("README.md").read_text()


@pytest.mark.parametrize(
    "source",
    [
        "from vlm_lens.engine.forward_pass import Pass",
        "import vlm_lens.engine",
        "from . import sink_tokens",
        "vl.edits.on_server.changes.Scale",
        "ctx.patches._groups",
        "model.no_such_method()",
    ],
)
def test_a_trespass_is_caught(source):
    assert list(trespasses(source))


@pytest.mark.parametrize("folder", ["probes", "hooks"])
def test_the_readme_runs(folder, tiny, tmp_path, monkeypatch):
    text = (ROOT / folder / "README.md").read_text()
    assert all((ROOT / folder / link).exists() for link in re.findall(r"\]\(([^#)]+)", text))
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vl, "load", lambda *_, **__: tiny("idefics3"))
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, {})


def test_the_examples_agree_through_nnsight(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    name = saved_tiny(tmp_path / "tiny")
    assert_examples_agree(vl.load(name, device_map="cpu"), vl.load(name, remote="local"))


@pytest.mark.remote
@pytest.mark.skipif("NDIF_TEST_FOLDER" not in os.environ, reason="needs the server of `make test-remote`")
def test_the_examples_agree_in_the_servers_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    name = saved_tiny(Path(os.environ["NDIF_TEST_FOLDER"]) / "examples")
    served = vl.load(name, remote=vl.Remote(sandbox=True, deadline=900))
    assert_examples_agree(vl.load(name, device_map="cpu"), served)
