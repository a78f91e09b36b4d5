"""`paddle-fast score`."""

import json

import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support.tiny import LINES, TRANSLATIONS

SOURCES, TARGETS = [*LINES, ""] * 3, [*TRANSLATIONS, ""] * 3


@pytest.fixture
def score(tiny_folder, tmp_path, capfd):
    def score(source, target=None, *flags, model=tiny_folder):
        (tmp_path / "a").write_text(source, "utf-8")
        (tmp_path / "b").write_text(target or "", "utf-8")
        files = ["--input", str(tmp_path / "a"), *["--target", str(tmp_path / "b")] * bool(target)]
        main(["score", str(model), *files, *flags])
        return capfd.readouterr().out.splitlines()

    return score


def test_two_files_or_two_columns(score, tiny_folder):
    expected = pf.load(tiny_folder).score(SOURCES, TARGETS)
    found = score("\n".join(SOURCES) + "\n", "\r\n".join(TARGETS) + "\n")
    assert list(map(float, found)) == pytest.approx(list(map(sum, expected)), abs=1e-5)
    columns = "".join(f"{a}\t{b}\n" for a, b in zip(SOURCES, TARGETS, strict=True))
    assert score(columns) == found
    lines = map(json.loads, score(columns, None, "--format", "jsonl"))
    assert [line["log_probabilities"] for line in lines] == expected


def test_the_task_prefix_is_added(score):
    source, target, name = "Thank you.", "Merci.", "google-t5/t5-small"
    (values,) = pf.load(name).score(f"translate English to French: {source}", target)
    assert score(source, target, "--to", "fr", model=name) == [f"{sum(values):.6f}"]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("w7\nw8", "w6", "has 2 lines and"),
        ("w7\tw6\nw8", None, "line 2 has 0 tabs"),
        ("w7\nw8", "w6\n" + "w6 " * 70, "the target of line 2 has 71 tokens"),
    ],
)
def test_what_is_refused(score, capfd, source, target, message):
    with pytest.raises(SystemExit):
        score(source, target)
    assert message in capfd.readouterr().err
