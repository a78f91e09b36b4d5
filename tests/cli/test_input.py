"""What the command takes for a line, and how it answers a pipe."""

import json
import os
import subprocess
import sys

import pytest

import paddle_fast as pf
from paddle_fast.cli import _input, _job
from paddle_fast.cli._journal import Journal
from paddle_fast.cli._main import main
from tests.support import tiny
from tests.support.commands import translated
from tests.support.tiny import LINES, TRANSLATIONS


@pytest.mark.parametrize("block", [1, 1 << 16])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Good\rmorning.\nThank you.\n", ["Good\rmorning.", "Thank you."]),
        ("a\r\r\nb\rc\r\n\r\ngröße", ["a", "b\rc", "", "größe"]),
        ("a\r\rb\r", ["a", "", "b"]),
        ("", []),
    ],
)
@pytest.mark.parametrize(("saved", "encoding"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
def test_lines(tmp_path, monkeypatch, block, text, lines, saved, encoding):
    monkeypatch.setattr(_input, "_BLOCK", block)
    (tmp_path / "in").write_bytes(text.encode(saved))
    assert _input.read_lines(tmp_path / "in", encoding) == lines


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"a\n" * 70000 + b"gr\xf6\xdfe\n", "utf-8", "line 70001 of .* the byte 0xf6.* --encoding"),
        (b"a\nb\xc3", "utf-8", "line 2 of .* the byte 0xc3"),
        (b"a\nb\0", "utf-8", "line 2 of .* has NUL"),
        (b"a", "hex", "cannot read .* --encoding"),
    ],
    ids=["late", "cut short", "NUL", "codec"],
)
def test_a_bad_byte_is_named_before_any_work(tmp_path, data, encoding, message):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(ValueError, match=message), _input.open_input(tmp_path / "in", encoding):
        pytest.fail("the work was begun")


def test_a_lone_cr_is_a_space_in_the_output(tiny_folder, tmp_path):
    translated(tiny_folder, "1\r2\nw7\n", tmp_path, "--raw")
    assert (tmp_path / "out").read_bytes() == b"1 2\nw6\n"


def test_a_pipe_is_answered_line_by_line(tiny_folder):
    line = ["timeout", "120", sys.executable, "-m", "paddle_fast", "translate", tiny_folder]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(line, bufsize=0, **pipes) as child:
        for source, expected in zip(LINES[:3], TRANSLATIONS, strict=False):
            child.stdin.write(f"{source}\n".encode())
            assert child.stdout.readline().decode() == f"{expected}\n"
        rest, error = child.communicate(b"w7\n\xff\n")
    assert (rest, child.returncode) == (b"w6\n", 1)
    assert b"line 5 of standard input has the byte 0xff" in error


def test_a_long_input_is_written_as_it_goes(tiny_folder, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(_job, "_FIRST_LINES", 2)
    monkeypatch.setattr(_job, "LINES_AT_ONCE", 5)
    run, seen = _job.Job._run_chunk, []

    def watched(job, translator, lines, progress):
        seen.append((len(lines), capfd.readouterr().out.splitlines()))
        return run(job, translator, lines, progress)

    monkeypatch.setattr(_job.Job, "_run_chunk", watched)
    (tmp_path / "in").write_text("\n".join(LINES[:12]), "utf-8")
    main(["translate", str(tiny_folder), "--input", str(tmp_path / "in")])
    written = [[], TRANSLATIONS[:2], TRANSLATIONS[2:6], TRANSLATIONS[6:11]]
    assert seen == list(zip([2, 4, 5, 1], written, strict=True))


def test_progress_is_read_a_chunk_at_a_time(tmp_path):
    journal = Journal(tmp_path / "out", 0)
    for first in range(1, 100, 10):
        journal.add(first, first + 9, {str(first): 1})
    resumed = Journal(tmp_path / "out", 0)
    assert {"1", "11"} <= set(resumed.read(1, 15)) <= {"1", "11", "21"}
    assert {"11", "21"} <= set(resumed.read(16, 30)) <= {"11", "21", "31"}
    assert {"31"} <= set(resumed.read(31, 35)) <= {"31", "41"}
    journal.remove()
    assert not os.listdir(tmp_path)


def test_blocks_of_code_are_copied(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_job, "LINES_AT_ONCE", 2)
    text = (
        "{0}\n````py\nw7\n```\n````\n{0}\n  <Script src=a>\nw7\n</script> {0}\n<pre>w7</pre>\n{0}"
    )
    found = translated(tiny_folder, text.format("w7"), tmp_path, "--raw", "--strict")
    assert found == text.format("w6").split("\n")
    assert translated(tiny_folder, "w7\n```\nw7", tmp_path, "--raw") == ["w6", "```", "w7"]
    assert "line 2 opens a block of code that never ends" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="1"):
        translated(tiny_folder, "```\nw7", tmp_path, "--raw", "--strict")
    assert translated(tiny_folder, "```\nw7", tmp_path, "--raw", "--split", "none") == ["```", "w6"]


def test_json_lines(tiny_folder, tmp_path):
    flags = "--format", "jsonl", "--n-best", "2"
    found = translated(tiny_folder, f"{LINES[0]}\n\nw7 zebra", tmp_path, *flags)
    first, blank, unknown = map(json.loads, found)
    (scores,) = pf.load(tiny_folder).generate(LINES[0], num_return_sequences=2).scores
    texts = map(tiny.text, tiny.HYPOTHESES[0])
    n_best = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=False)]
    assert first == {"line": 1, **n_best[0], "n_best": n_best, "problems": []}
    assert (blank["line"], blank["text"], blank["problems"]) == (2, "", [])
    assert unknown["problems"][0] == "the model cannot read some characters of this text"


def test_strict_fails_and_keeps_the_old_output_and_the_work(tiny_folder, tmp_path, capsys):
    assert translated(tiny_folder, "w7", tmp_path, "--strict") == ["w6"]
    with pytest.raises(SystemExit, match="1"):
        translated(tiny_folder, "w8\nw7 zebra", tmp_path, "--strict")
    assert "1 of the 2 lines have problems" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "w6\n"
    assert len(translated(tiny_folder, "w8\nw7 zebra", tmp_path)) == 2
    report = capsys.readouterr().err
    assert "2 of the 2 lines were finished" in report
    assert "cannot read some characters of line(s) 2" in report
