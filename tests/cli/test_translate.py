import subprocess
import sys

import pytest

import paddle_fast as pf
from paddle_fast.cli import _flags
from paddle_fast.cli._main import _parser
from paddle_fast.generation import _decoding, _options, _sources
from tests.support import tiny
from tests.support.commands import command, translated
from tests.support.tiny import LINES, TRANSLATIONS


@pytest.fixture
def translate(tiny_folder, tmp_path):
    return lambda data, *flags: translated(tiny_folder, data, tmp_path, *flags)


def test_standard_streams_keep_order_and_blank_lines(tiny_folder):
    lines = ["", *LINES[:9], "  ", *LINES[9:], "\n"]
    done = command("translate", tiny_folder, text="\n".join(lines))
    assert done.stderr == ""
    assert done.stdout == "\n".join(["", *TRANSLATIONS[:9], "", *TRANSLATIONS[9:], "\n"])


def test_t5_task_prefixes():
    text = "The house is wonderful.\n"
    german = command("translate", "google-t5/t5-small", text=text)
    assert german.stdout == "Das Haus ist wunderbar.\n"
    french = command("translate", "google-t5/t5-small", "--to", "fr", text=text)
    assert french.stdout == "La maison est merveilleuse.\n"


def test_standard_output_by_name_is_not_replaced(tiny_folder, tmp_path):
    (tmp_path / "log").write_text("old\n")
    with (tmp_path / "log").open("a") as log:
        line = [sys.executable, "-m", "paddle_fast", "translate", tiny_folder]
        subprocess.run([*line, "--output", "/dev/stdout"], input=b"w7", stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "old\nw6\n"


def test_flags_and_several_batches(translate, monkeypatch):
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", 5)
    found = translate("\n".join(LINES), "--beam-size", "1", "--threads", "1")
    assert found == [tiny.text(ids) for ids in tiny.GREEDY]


@pytest.mark.parametrize("hand_over_ms", [0, 250])
@pytest.mark.parametrize(("rows", "tokens"), [(4, 1024), (12, 1024), (20, 2), (1, 1)])
def test_lines_that_take_turns_get_their_own_answers(
    translate, monkeypatch, rows, tokens, hand_over_ms
):
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", rows)
    monkeypatch.setattr(_decoding, "_TOKENS_PER_BEAM", tokens)
    monkeypatch.setattr(_sources, "_HAND_OVER_MS", hand_over_ms)
    monkeypatch.setattr(_sources, "_PADDED_TOKENS", 100)
    expected = [tiny.text(h) for row in tiny.HYPOTHESES for h in row[:2]]
    found = translate("\n".join(["", *LINES, *LINES]), "--n-best", "2")
    assert found == ["", "", *expected, *expected]


def test_lines_take_turns_under_a_relative_limit(translate, tiny_folder, monkeypatch):
    tiny.write_folder(tiny_folder, use_rel_len=True, max_out_len=2)
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", 8)
    model = pf.load(tiny_folder)
    assert translate("\n".join(LINES)) == [model.generate(line).texts[0][0] for line in LINES]


def test_a_line_samples_with_the_seed_plus_its_number(translate, tiny_folder, monkeypatch):
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", 6)
    flags = ["--do-sample", "--temperature", "3", "--seed", "7", "--n-best", "2"]
    found = translate("\n".join(LINES), *flags, "--prefix-ids", "9,10")
    options = {"do_sample": True, "temperature": 3, "num_return_sequences": 2}
    seeds = list(range(8, 8 + len(LINES)))
    alone = pf.load(tiny_folder).generate(LINES, seed=seeds, prefix_ids=[9, 10], **options)
    assert found == [text for row in alone.texts for text in row]
    assert len(set(found)) > len(LINES)


def test_every_option_has_a_flag():
    flags = (
        "--max-new-tokens 9 --min-new-tokens 2 --eos-token-id 1,2 --n-best 2 --num-beams 3 "
        "--length-penalty -1 --early-stopping never --diversity-rate 0.5 --no-do-sample "
        "--temperature 2 --top-k 0 --top-p 0.5 --repetition-penalty 2 --presence-penalty 1 "
        "--no-repeat-ngram-size 2 --bad-words-ids 4,5 --bad-words-ids 6 --stop-words-ids 7 "
        "--stop-strings a --stop-strings b --seed 0 --prefix-ids 3 --min-p 0.1 "
        "--suppress-tokens 4,5 --begin-suppress-tokens 6 --forced-bos-token-id 7 "
        "--force-words-ids 8,9"
    )
    found = _flags.options(_parser().parse_args(["translate", "model", *flags.split()]))
    assert set(found) == {*_options.OPTIONS, "seed", "prefix_ids"}
    assert (found["bad_words_ids"], found["stop_strings"]) == ([[4, 5], [6]], ["a", "b"])


def test_a_stop_is_not_reported_as_cut_off(translate, capsys):
    assert translate(LINES[0], "--beam-size", "1", "--stop-strings", "4 w3") == ["w54 w31"]
    assert capsys.readouterr().err == ""


def test_lines_that_reach_the_limit_are_reported(translate, capsys):
    found = translate("\n".join(LINES[:3]), "--beam-size", "1", "--max-new-tokens", "2")
    assert found == ["w54 w31", "w6", "w15 w4"]
    assert "cut off line(s) 1, 3;" in capsys.readouterr().err


def test_files_as_people_save_them(translate):
    assert translate("\r\n".join(LINES).encode("utf-8-sig")) == TRANSLATIONS
    assert translate("\n".join(LINES).encode("utf-16"), "--encoding", "utf-16") == TRANSLATIONS
    odd_spaces = LINES[0].replace(" ", "\u2028", 1).replace(" ", "\f")
    assert translate(odd_spaces) == TRANSLATIONS[:1]
    assert translate(b"") == []


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("größe@@".encode("latin-1"), [], "--encoding"),
        ("w7".encode("utf-16-le"), [], "--encoding"),
        (b"w7\n" + b"w7 " * 70, [], "line 2 has 71 tokens"),
        pytest.param(
            b"w7\n\n" + b"w7 " * 40000, [], "line 3 has 40001 tokens; the limit", id="long"
        ),
        (b"w7", ["--to", "de"], "no task prefixes"),
        (b"w7", ["--max-new-tokens", "99"], "positions for 65"),
        (b"w7", ["--beam-size", "0"], "--num-beams: '0'"),
        (b"w7", ["--top-p", "0.5"], "it needs do_sample=True"),
        (b"w7", ["--bad-words-ids", "4,x"], "'x' is not a whole number"),
        (b"w7", ["--precision", "int3"], "invalid choice"),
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
    monkeypatch.setattr(_decoding.Run, "read", interrupted)
    with pytest.raises(SystemExit, match="130"):
        translate(b"w8")
    assert (tmp_path / "out").read_text() == "w6\n"
