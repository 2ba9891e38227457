"""The wheel, in a new environment outside the checkout that has only the declared dependencies."""

import html
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import vlm_lens as vl

pytestmark = pytest.mark.wheel

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
IMPORT_ALL = """
import importlib, pkgutil, vlm_lens
for module in pkgutil.walk_packages(vlm_lens.__path__, "vlm_lens."):
    if module.name != "vlm_lens.__main__":
        importlib.import_module(module.name)
print(vlm_lens.__file__)
"""


def run(*command, cwd):
    # Without bytecode, each process would compile torch and transformers again.
    left_out = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if name not in left_out}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so a file that either leaves out is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def home(wheel, tmp_path_factory):
    """uv links the packages from its cache, so only the first run downloads them."""
    folder = tmp_path_factory.mktemp("user")
    run(*UV, "venv", "--python", sys.executable, cwd=folder)
    # Unless told, `python -m uv` installs into the environment that it came from.
    target = ["--python", folder / ".venv/bin/python"]
    run(*UV, "pip", "install", *target, "--constraint", ROOT / "constraints.txt", wheel, cwd=folder)
    return folder


def test_it_holds_the_whole_package_and_the_licence_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    source = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "vlm_lens").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    info = f"vlm_lens-{vl.__version__}.dist-info/"
    assert {name for name in names if not name.startswith(info)} == source
    assert names >= {
        f"{info}licenses/LICENSE",
        "vlm_lens/py.typed",
        "vlm_lens/__init__.pyi",
        "vlm_lens/lens/shipped/SmolVLM-256M-Instruct.safetensors",
        "vlm_lens/paradigms/training/configs/small.yaml",
        "vlm_lens/viz/templates/report.html",
    }


def test_every_module_imports(home):
    assert Path(run(home / ".venv/bin/python", "-c", IMPORT_ALL, cwd=home).strip()).is_relative_to(home)


@pytest.mark.real
def test_the_demo_runs_with_the_shipped_transport(home):
    run(home / ".venv/bin/vlm-lens", "demo", "--limit", "1", cwd=home)
    page = (home / "out/demo/index.html").read_text(encoding="utf-8")
    assert "data:image/" in page and '"source": "shipped"' in html.unescape(page)


def test_a_git_url_installs_the_same_files(wheel, tmp_path):
    """From a repository of the files that git doesn't ignore, so that a rule in .gitignore can't hide one."""
    repository, target = tmp_path / "repository", tmp_path / "installed"
    shutil.copytree(ROOT / "vlm_lens", repository / "vlm_lens")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *command, cwd=repository)
    run(*UV, "pip", "install", "--no-deps", "--target", target, f"git+{repository.as_uri()}", cwd=tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith("vlm_lens/")]
        assert names and all((target / name).read_bytes() == archive.read(name) for name in names)
