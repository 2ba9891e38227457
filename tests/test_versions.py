"""The ranges of versions that pyproject.toml allows, and what old versions of our dependencies got wrong."""

import os
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from vlm_lens.cli import main

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS["peft"] + EXTRAS["sae"]]


@pytest.mark.skipif("LOWEST_VERSIONS" not in os.environ, reason="runs in make test-lowest")
@pytest.mark.parametrize("requirement", REQUIRED, ids=lambda requirement: requirement.name)
def test_the_lower_bound_is_what_is_installed(requirement):
    """Where another package needs more, the resolver passes over our bound, which then goes untested."""
    (bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
    assert Version(version(requirement.name)) == Version(bound)


def test_the_pinned_versions_are_allowed():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert not [one for one in REQUIRED if one.name in pinned and pinned[one.name] not in one.specifier]


@pytest.mark.parametrize(("arguments", "missing"), [(["probe"], "argument"), (["probe", "a", "b"], "option")])
def test_a_missing_argument_is_named(capsys, arguments, missing):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert f"Missing {missing}" in capsys.readouterr().err
