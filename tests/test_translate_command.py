import subprocess
import sys

import pytest

from paddle_fast import _cli, _model, _translate

from . import tiny

LINES = [tiny.text(row) for row in tiny.ROWS]
BEAM = [tiny.text(row[0]) for row in tiny.CASES["beam"]["v1_beam4"]["hypotheses"]]


def command(*arguments, text=""):
    line = [sys.executable, "-m", "paddle_fast", *map(str, arguments)]
    return subprocess.run(line, input=text, capture_output=True, encoding="utf-8")


@pytest.fixture
def translate(tiny_folder, tmp_path):
    """Runs the command in this process, from bytes to the output file's lines."""

    def run(data, *flags):
        (tmp_path / "in").write_bytes(data)
        files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
        _cli.main(["translate", str(tiny_folder), *files, *flags])
        return (tmp_path / "out").read_text(encoding="utf-8").split("\n")[:-1]

    return run


def test_standard_streams_keep_order_and_blank_lines(tiny_folder):
    done = command(
        "translate", tiny_folder, text="\n".join(["", *LINES[:9], "  ", *LINES[9:], "\n"])
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "\n".join(["", *BEAM[:9], "", *BEAM[9:], "\n"])


def test_t5_task_prefixes():
    text = "The house is wonderful.\n"
    assert (
        command("translate", "google-t5/t5-small", text=text).stdout == "Das Haus ist wunderbar.\n"
    )
    french = command("translate", "google-t5/t5-small", "--to", "fr", text=text)
    assert french.stdout == "La maison est merveilleuse.\n"


def test_standard_output_by_name_is_not_replaced(tiny_folder, tmp_path):
    (tmp_path / "log").write_text("old\n")
    with (tmp_path / "log").open("a") as log:
        line = [
            sys.executable,
            "-m",
            "paddle_fast",
            "translate",
            tiny_folder,
            "--output",
            "/dev/stdout",
        ]
        subprocess.run(line, input=b"w7", stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "old\nw6\n"


def test_flags_and_several_batches(translate, monkeypatch):
    monkeypatch.setattr(_translate, "_BATCH_ROWS", 5)
    found = translate("\n".join(LINES).encode(), "--beam-size", "1", "--threads", "1")
    assert found == [tiny.text(ids) for ids in tiny.CASES["greedy"]["ids"]]


def test_lines_that_reach_the_limit_are_reported(translate, capsys):
    found = translate("\n".join(LINES[:3]).encode(), "--beam-size", "1", "--max-new-tokens", "2")
    assert found == ["w54 w31", "w6", "w15 w4"]
    assert "cut off line(s) 1, 3;" in capsys.readouterr().err


def test_files_as_people_save_them(translate):
    assert translate("\r\n".join(LINES).encode("utf-8-sig")) == BEAM
    assert translate("\n".join(LINES).encode("utf-16"), "--encoding", "utf-16") == BEAM
    assert translate(LINES[0].replace(" ", "\u2028", 1).replace(" ", "\f").encode()) == BEAM[:1]
    assert translate(b"") == []


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("größe@@".encode("latin-1"), [], "--encoding"),
        ("w7".encode("utf-16-le"), [], "--encoding"),
        (b"w7\n" + b"w7 " * 70, [], "line 2 has 71 tokens"),
        (b"w7", ["--to", "de"], "no task prefixes"),
        (b"w7", ["--max-new-tokens", "99"], "positions for 65"),
        (b"w7", ["--beam-size", "0"], "--beam-size: '0'"),
        (b"w7", ["--precision", "int4"], "invalid choice"),
        (b"w7", ["--input", "/no/such/file"], "/no/such/file"),
        (b"w7", ["--output", "/no/such/file"], "cannot write /no/such/file"),
    ],
)
def test_failure_is_one_line_and_keeps_the_old_output(
    translate, tmp_path, capsys, data, flags, message
):
    (tmp_path / "out").write_text("good\n")
    with pytest.raises(SystemExit) as stopped:
        translate(data, *flags)
    assert stopped.value.code != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "out").read_text() == "good\n"
    assert not list(tmp_path.glob(".*"))


def test_interrupt_keeps_the_old_output(translate, tmp_path, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    assert translate(b"w7") == ["w6"]
    monkeypatch.setattr(_model.Model, "generate", interrupted)
    with pytest.raises(SystemExit, match="130"):
        translate(b"w8")
    assert (tmp_path / "out").read_text() == "w6\n"
