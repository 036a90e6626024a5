"""The benchmarks are too slow to run here, so this checks that they still fit together."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import pytest

SCRIPTS = sorted((Path(__file__).parent.parent / "benchmarks").glob("[!_]*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_benchmark_uses_only_names_that_its_imports_have(script):
    names = vars(importlib.import_module(f"benchmarks.{script.stem}"))
    missing = [
        f"line {node.lineno}: {node.value.id}.{node.attr}"
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and isinstance(module := names.get(node.value.id), ModuleType)
        and not hasattr(module, node.attr)
    ]
    assert not missing
