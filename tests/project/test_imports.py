"""Tests share code only through helper modules, and the benchmarks run without the tests."""

import re

import pytest

from tests.support import ROOT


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
