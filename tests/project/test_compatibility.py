"""What every later release must keep: the names that the docs show, and the stored formats.

A change to a line of tests/data/public.txt that breaks a program needs a step in CHANGELOG.md.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import re

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.cli._main import _parser
from paddle_fast.generation import _options
from tests.support import DATA, ROOT, c_api, tiny
from tests.support.c_api import FORMAT_2

# `paddle-fast export` of the tiny model at float16, under Paddle 3.3, without the op library.
FORMAT_1 = DATA / "exported-format-1"
PUBLIC = (DATA / "public.txt").read_text()
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
DOCS = "\n".join(page.read_text("utf-8") for page in PAGES)


def signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(owner):
    """Those that are ours, not Paddle's."""
    ours = [vars(base) for base in owner.__mro__ if base.__module__.startswith("paddle_fast")]
    if dataclasses.is_dataclass(owner):
        yield from (f".{field.name}" for field in dataclasses.fields(owner))
    elif issubclass(owner, Exception):
        yield f"({owner.__base__.__name__})"
    elif issubclass(owner, paddle.nn.Layer):
        yield signature(owner.__init__, 1)  # The other classes are made by a function.
    names = {name for base in ours for name in base if not name.startswith("_")}
    if issubclass(owner, paddle.nn.Layer):
        names -= set(dir(paddle.nn.Layer)) - {"forward"}
    elif any("__call__" in base for base in ours):
        names.add("__call__")
    for name in sorted(names):
        member = getattr(owner, name)
        yield f".{name}{signature(member, 1) if callable(member) else ''}"


def public():
    for name in pf.__all__:
        value = getattr(pf, name)
        for rest in dict.fromkeys(members(value)) if inspect.isclass(value) else [signature(value)]:
            yield name + rest
    yield from (f"option {name}={default!r}" for name, default in sorted(_options.OPTIONS.items()))
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        flags = (flag for a in parser._actions for flag in a.option_strings or [a.metavar])
        yield " ".join(["paddle-fast", command, *sorted(set(flags) - {"-h", "--help"})])


def test_public_names_and_signatures():
    assert list(public()) == PUBLIC.splitlines()


def test_type_checkers_see_the_public_names():
    assert sorted(re.findall(r"import (\w+) as \1\b", inspect.getsource(pf))) == pf.__all__


def words(text):
    """A flag is the name of its option or keyword, with hyphens."""
    return {word.replace("-", "_") for word in re.findall(r"[A-Za-z_][\w-]*", text)}


def test_every_kept_name_is_in_the_docs():
    without_defaults = re.sub(r"=[^,)\n]*", "", PUBLIC)
    assert words(without_defaults) - words(DOCS) == {"__call__"}


def test_every_name_in_the_docs_is_kept():
    imported = re.findall(r"from paddle_fast import ([\w, ]+)", DOCS)
    commands = re.findall(r"paddle-fast (?:translate|generate|export|build)\b([^`\n]*)", DOCS)
    flags = re.findall(r"--[\w-]+", " ".join(commands))
    shown = words(" ".join([*re.findall(r"\bpf\.(\w+)", DOCS), *imported, *flags]))
    assert len(shown) > 15
    assert shown - words(PUBLIC) == set()


def test_every_module_is_private():
    modules = pkgutil.walk_packages(pf.__path__, "paddle_fast.")
    names = [module.name for module in modules if not module.ispkg]
    assert names
    assert [name for name in names if not name.rpartition(".")[2].startswith("_")] == []


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_folder_of_each_format_opens(folder):
    result = pf.load(folder).generate(tiny.LINES)
    assert result.sequences == tiny.BEST
    np.testing.assert_allclose(result.scores, np.array(tiny.SCORES)[:, :1], atol=0.02)


@pytest.mark.skipif(paddle.__version__ < "3", reason="the graph is Paddle 3's")
@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_graph_of_each_format_runs_on_these_ops(folder):
    sources = paddle.to_tensor(tiny.SOURCES)
    ids, *_ = paddle.jit.load(str(folder / "model"))(sources, (sources != 0).astype("int64"))
    found = [tiny.until_eos(row[0]) for row in ids.numpy()]
    assert found == [row[0] for row in tiny.HYPOTHESES]


def test_folder_of_format_2_opens_in_c():
    with c_api.Model(FORMAT_2) as model:
        assert [model.generate(row)[0] for row in tiny.ROWS] == tiny.BEST
