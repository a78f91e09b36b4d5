"""A folder uses only itself and those before it, and nothing imports from a test."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.support import ROOT

PACKAGE = "base engine text weights formats families generation layers cli"
CORE = "base kernels search model cache runtime export api"


def imported(path):
    """The package's folders that a Python file imports, at its top or inside a function."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    # The public names lead to every folder, so only the last folder may import them.
    parts = (f"{name}.cli".split(".") for name in names)
    return [folder for root, folder, *_ in parts if root == "paddle_fast"]


def included(path):
    return re.findall(r'#include "core/(\w+)/', path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("root", "order", "pattern", "uses"),
    [
        ("paddle_fast", PACKAGE.split(), "*/**/*.py", imported),
        ("custom_ops/core", CORE.split(), "*/*.[ch]*", included),
    ],
    ids=["package", "core"],
)
def test_dependencies_point_one_way(root, order, pattern, uses):
    files = [path.relative_to(ROOT / root) for path in (ROOT / root).glob(pattern)]
    assert {path.parts[0] for path in files} == set(order)
    wrong = [
        f"{path} uses {folder}"
        for path in files
        for folder in uses(ROOT / root / path)
        if folder not in order[: order.index(path.parts[0]) + 1]
    ]
    assert wrong == []


# The patterns search the text, so they also find imports in scripts that tests keep in strings.
@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("tests", r"\b(?:from|import) (?:tests|\.)[\w.]*?(?: import (?:\([^)]*?|.*?))?\btest_\w+"),
        ("benchmarks", r"\b(?:from|import) tests\b.*"),
    ],
    ids=["a test is imported", "a benchmark imports from tests"],
)
def test_no_forbidden_import(folder, forbidden):
    sources = {path: path.read_text("utf-8") for path in (ROOT / folder).rglob("*.py")}
    found = [(path, line) for path, text in sources.items() for line in re.findall(forbidden, text)]
    assert sources
    assert found == []
