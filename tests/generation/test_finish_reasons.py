import io
import sys

import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support import text_folders as t
from tests.support import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    t.save_chat_model(folder)
    return folder


def test_each_reason_also_at_the_limit(folder):
    model = pf.load(folder)
    ids, end = model.encode("the house is"), [2]
    options = {
        "prefix_ids": [ids[:-1] + end, ids, ids, ids, ids],
        "max_new_tokens": len(ids),
        "stop_words_ids": [[], [ids[-2:]], [], [[9, ids[-1]]], []],
        "stop_strings": [[], [], ["e i"], ["it"], ["ho"]],
    }
    expected = ["end", "stop", "stop", "length", "stop"]
    assert model.generate(["a"] * 5, **options).finish_reasons == [[r] for r in expected]
    twice = model.generate(["a"] * 5, do_sample=True, num_return_sequences=2, **options)
    assert twice.finish_reasons == [[r, r] for r in expected]
    tokens = list(model.stream(["a"] * 5, **options))
    last = {token.row: token.finish_reason for token in tokens if token.last}
    assert last == dict(enumerate(expected))
    assert {token.finish_reason for token in tokens if not token.last} == {None}


def test_end_token_that_the_limit_forces(tmp_path):
    t.save_model(tmp_path, "bart")
    prefixes = {"prefix_ids": [[5, 2], [5, 5]], "max_new_tokens": 3}
    result = pf.load(tmp_path).generate([[7, 2]] * 2, **prefixes)
    assert result.sequences == [[[5, 2]], [[5, 5, 2]]]
    assert result.finish_reasons == [["end"], ["length"]]


def test_each_beam_has_its_own(tiny_folder):
    result = pf.load(tiny_folder).generate(tiny.ROWS, max_new_tokens=3, num_return_sequences=4)
    ended = [["end" if tiny.EOS in ids else "length" for ids in row] for row in result.sequences]
    assert result.finish_reasons == ended
    assert {reason for row in ended for reason in row} == {"end", "length"}


@pytest.mark.parametrize("flags", [["a"], ["a", "--beam-size", "2"], ["--chat"]])
def test_command_says_when_a_reply_was_cut(folder, flags, capfd, monkeypatch):
    for last, cut in [("5", True), ("2", False)]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
        limit = ["--max-new-tokens", "2", "--prefix-ids", f"5,{last}"]
        main(["generate", str(folder), *flags, *limit])
        assert ("the length limit cut off the reply" in capfd.readouterr().err) == cut
