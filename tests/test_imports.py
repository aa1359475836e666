"""Imports run one way."""

import ast

from tests.helpers import ROOT

SOURCE = ROOT / "omniloader"
FRAMEWORKS = {"accelerate", "datasets", "lightning", "pyarrow", "torchdata", "transformers"}


def imported_by(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [
        name.name for node in nodes if isinstance(node, ast.Import) for name in node.names
    ]


def packages_of(files):
    return {name.split(".")[0] for file in files for name in imported_by(file)}


def test_only_integrations_import_a_framework():
    core = [file for file in SOURCE.rglob("*.py") if file.parent.name != "integrations"]
    assert not packages_of(core) & FRAMEWORKS
    assert not any("integrations" in name for file in core for name in imported_by(file))


def test_planning_needs_no_torch_and_regimes_nothing_of_the_package():
    assert packages_of(SOURCE.glob("sampling/_planning/*.py")) & {"numpy", "torch"} == {"numpy"}
    assert "omniloader" not in packages_of([SOURCE / "_core/regimes.py"])
