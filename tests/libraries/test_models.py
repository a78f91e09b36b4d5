"""Folders and objects give the ids and scores of the library's own `generate`."""

import functools

import pytest

import paddle_fast as pf
from tests.libraries import models as m
from tests.support.recorded import assert_generates


@functools.cache
def reference(case):
    model = m.build(case)
    return model, [(search, *m.expected(case, model, search)) for search in m.SEARCHES]


def assert_same(ours, case):
    model, searches = reference(case)
    for search in searches:
        assert_generates(ours, m.inputs(case, model), *search)


@pytest.mark.parametrize("form", m.FORMS)
@pytest.mark.parametrize("case", m.CASES)
def test_folder(tmp_path, case, form):
    m.build(case).save_pretrained(str(tmp_path), **m.FORMS[form])
    assert "shards" not in form or list(tmp_path.glob("*.index.json"))
    assert_same(pf.load(tmp_path), case)


@pytest.mark.parametrize("case", m.CASES)
def test_object(case):
    assert_same(pf.load(reference(case)[0]), case)
