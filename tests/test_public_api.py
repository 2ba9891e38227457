"""Public names and signatures are promises, and editors can see them."""

import subprocess
import sys

import jedi
import pytest
from public_api import breaks, parameters, recorded, surface

import vlm_lens as vl


@pytest.fixture(scope="module")
def current():
    return surface()


def test_nothing_public_has_broken(current):
    broken = list(breaks(recorded(), current))
    assert not broken, "\n".join(["People's scripts rely on these. Add; don't rename or remove:", *broken])


def test_additions_are_recorded(current):
    old = recorded()
    added = [name for name in current if name not in old or current[name] != old[name]]
    assert not added, f"If these are to be public for good, run `make record-api`: {', '.join(added)}"


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, *, c=2, **more: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2, **rest: 0, False),
        (lambda a=0, b=1, c=2, **more: 0, False),
        (lambda x, b=1, *, c=2, **more: 0, True),
        (lambda a, d=0, b=1, *, c=2, **more: 0, True),
        (lambda a, *, b=1, c=2, **more: 0, True),
        (lambda a, b=5, *, c=2, **more: 0, True),
        (lambda a, b, *, c=2, **more: 0, True),
        (lambda a, b=1, *, c=2, d, **more: 0, True),
        (lambda a, b=1, **more: 0, True),
        (lambda a, b=1, *, c=2: 0, True),
    ],
)
def test_breaks_are_told_from_additions(changed, broken):
    old = {"f": parameters(lambda a, b=1, *, c=2, **more: 0)}
    assert any(breaks(old, {"f": parameters(changed), "new": None})) == broken


def test_a_lost_name_or_a_method_turned_property_is_a_break():
    assert len(list(breaks({"gone": None, "method": []}, {"method": None}))) == 2


def test_editors_complete_the_lazy_names(tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))

    def offered(text):
        script = jedi.Script(f"import vlm_lens as vl\n{text}", environment=jedi.InterpreterEnvironment())
        return {completion.name for completion in script.complete()}

    assert offered("vl.") >= set(vl.__all__)
    assert offered("vl.probes.") >= set(vl.probes.__all__)
    assert "untiled=" in offered("vl.load('a/model', unt")


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, vlm_lens as vl; dir(vl), dir(vl.probes), dir(vl.data); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "vlm_lens.probes" in loaded and not {"torch", "numpy", "transformers"} & set(loaded)


@pytest.mark.slow
def test_a_probe_that_imports_nnsight_leaves_anyio_importable():
    code = "import vlm_lens as vl; vl.probes.WordMaps; import anyio.abc._sockets, anyio.streams.tls"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
