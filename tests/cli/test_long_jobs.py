"""`paddle-fast translate` resumed after a kill, and shared among ranks."""

import os
import time
from pathlib import Path

import paddle
import pytest

from benchmarks.launcher import COMMAND, launch
from paddle_fast.cli import _job
from paddle_fast.cli._main import main
from paddle_fast.generation._translation import Translator
from tests.support import tiny
from tests.support.faults import OTHER_USER, needs_root, ordinary_user
from tests.support.tiny import JOB_LINES, JOB_TRANSLATIONS


@pytest.fixture
def job(tiny_folder, tmp_path):
    (tmp_path / "in").write_text("\n".join(JOB_LINES), "utf-8")
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out [1]"]
    return list(map(str, ["translate", tiny_folder, *files]))


def output(folder):
    assert not list(folder.glob("*.progress*")) + list(folder.glob(".*"))
    return (folder / "out [1]").read_text("utf-8").splitlines()


@pytest.fixture
def run(job, monkeypatch):
    """Runs the job here, interrupted after `stop_after` lines. Returns the lines' numbers."""
    translate = Translator.translate

    def run(*flags, stop_after=None):
        numbers = []

        def watched(*arguments):
            for finished in translate(*arguments):
                for number, line in finished.items():
                    if len(numbers) == stop_after:
                        raise KeyboardInterrupt
                    numbers.append(number)
                    yield {number: line}

        monkeypatch.setattr(Translator, "translate", watched)
        try:
            main([*job, *flags])
        except SystemExit as stop:
            assert (stop.code, len(numbers)) == (130, stop_after)
        return numbers

    return run


def test_no_finished_line_is_done_again(run, tmp_path, capsys):
    first = run(stop_after=9)
    journal = tmp_path / "out [1].progress0"
    journal.write_bytes(journal.read_bytes()[:-5])  # As a kill during the last write would.
    second, third = run(stop_after=7), run()
    assert sorted(first[:-1] + second + third) == list(range(1, len(JOB_LINES) + 1))
    assert "15 of the 33 lines were finished by an earlier run" in capsys.readouterr().err
    assert output(tmp_path) == JOB_TRANSLATIONS


def test_resumed_sampling_equals_an_unbroken_run(run, tmp_path, monkeypatch):
    flags = ["--do-sample", "--temperature", "3", "--seed", "5", "--n-best", "2"]
    run(*flags)
    unbroken = output(tmp_path)
    monkeypatch.setattr(_job, "LINES_AT_ONCE", 7)
    run(*flags, stop_after=20)
    monkeypatch.setattr(_job, "LINES_AT_ONCE", 4)  # Another number of ranks has other chunks.
    assert len(run(*flags)) == len(JOB_LINES) - 20
    assert output(tmp_path) == unbroken


def test_edited_line_is_done_again(run, tmp_path):
    edited = run(stop_after=20)[-1] - 1
    lines = [*JOB_LINES[:edited], "w7", *JOB_LINES[edited + 1 :]]
    (tmp_path / "in").write_text("\n".join(lines), "utf-8")
    assert len(run()) == len(JOB_LINES) - 19
    assert output(tmp_path) == [*JOB_TRANSLATIONS[:edited], "w6", *JOB_TRANSLATIONS[edited + 1 :]]


@pytest.mark.parametrize(
    "flags", [["--beam-size", "2"], ["--precision", "int8"], ["--avoid-unknown"]]
)
def test_other_options_start_again(run, flags):
    run(stop_after=20)
    assert len(run(*flags)) == len(JOB_LINES)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("transformer.decoder.layers.1.linear1.weight", (63, 127)),
        ("transformer.encoder.layers.0.norm1.bias", 63),
    ],
)
def test_one_changed_value_starts_again(run, tiny_folder, name, index):
    state = paddle.load(str(tiny.CHECKPOINT), return_numpy=True)
    run(stop_after=20)
    state[name][index] += 0.001
    paddle.save(state, str(tiny_folder / "transformer.pdparams"))
    assert len(run()) == len(JOB_LINES)


def test_another_vocabulary_starts_again(run, tiny_folder, tmp_path):
    run(stop_after=20)
    vocabulary = tiny_folder / "vocab.txt"
    vocabulary.write_text(vocabulary.read_text("utf-8").replace("\nw6\n", "\nsix\n"), "utf-8")
    assert len(run()) == len(JOB_LINES)
    words = " ".join(output(tmp_path)).split()
    assert "six" in words
    assert "w6" not in words


def test_progress_is_private(run, tmp_path):
    run(stop_after=3)
    assert (tmp_path / "out [1].progress0").stat().st_mode & 0o777 == 0o600


def test_what_is_only_named_like_progress_is_left_alone(run, tmp_path):
    notes, link, dangling, folder = (tmp_path / f"out [1].progress{n}" for n in (1, 0, 2, 3))
    notes.write_text("mine")
    (tmp_path / "target").write_text("mine too")
    link.symlink_to("target")
    dangling.symlink_to("absent")
    folder.mkdir()
    before = set(tmp_path.iterdir())
    run(stop_after=20)
    assert len(run()) == len(JOB_LINES) - 20
    assert set(tmp_path.iterdir()) == before | {tmp_path / "out [1]"}
    assert (notes.read_text(), link.read_text()) == ("mine", "mine too")


@pytest.mark.parametrize("how", ["link", pytest.param("owner", marks=needs_root)])
def test_progress_that_is_not_our_own_file_is_not_believed(run, tmp_path, how):
    run(stop_after=20)
    journal = tmp_path / "out [1].progress0"
    if how == "link":
        journal.symlink_to(journal.rename(tmp_path / "elsewhere"))
    else:
        os.chown(journal, OTHER_USER, OTHER_USER)
    assert len(run()) == len(JOB_LINES)
    assert journal.exists()


@pytest.mark.parametrize(
    ("make", "mode"), [(Path.touch, 0o700), (Path.mkdir, 0o000), (Path.mkdir, 0o600)]
)
def test_no_progress_is_kept_in_what_cannot_be_entered(make, mode):
    """As on a second machine, where nothing else looks at the output's folder."""
    with ordinary_user() as folder:
        make(folder / "results", mode)
        journal = _job.Journal(folder / "results/out", 1)
        journal.add(1, 1, {"key": "entry"})
        assert (journal.is_kept, journal.read()) == (False, {})


# The second rank is killed when it has finished its first lines.
KILLED = """
import os, pathlib, signal
from paddle_fast.cli._main import main
from paddle_fast.cli import _job, _journal
from paddle_fast.generation import _sources

def add(journal, first, last, entries, add=_journal.Journal.add):
    add(journal, first, last, entries)
    if os.environ["PADDLE_TRAINER_ID"] == "1" and len(entries) > 1:
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

_journal.Journal.add, _sources._LIVE_BEAMS, _job.LINES_AT_ONCE = add, 24, 10
main()
"""


def test_killed_rank_ends_the_job_and_two_ranks_resume_it(job, tmp_path):
    (tmp_path / "killed.py").write_text(KILLED)
    assert launch(tmp_path, "killed.py", *job).returncode != 0
    assert time.time() - (tmp_path / "killed").stat().st_mtime < 30
    assert not (tmp_path / "out [1]").exists()
    kept = len(_job.Journal(tmp_path / "out [1]", 0).read())
    assert 1 < kept < len(JOB_LINES) - 1

    done = launch(tmp_path, COMMAND, *job)
    assert done.returncode == 0, done.stdout
    assert f"{kept} of the {len(JOB_LINES)} lines were finished" in done.stdout
    assert output(tmp_path) == JOB_TRANSLATIONS


@pytest.mark.stress
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("['--beam-size', '2']", "the ranks disagree: num_beams is"),
        ("['--input', 'odd.py']", "the ranks disagree: the input is"),
        ("['--input', 'absent']", "No such file or directory: 'absent'"),
    ],
)
def test_odd_rank_ends_the_job_before_any_work(job, tmp_path, flags, message):
    (tmp_path / "odd.py").write_text(
        "import os, sys; from paddle_fast.cli._main import main\n"
        f"main(sys.argv[1:] + {flags} * int(os.environ['PADDLE_TRAINER_ID']))"
    )
    done = launch(tmp_path, "odd.py", *job)
    assert done.returncode != 0
    assert message in done.stdout
    assert not list(tmp_path.glob("out*"))


@pytest.mark.stress
def test_three_ranks_with_two_lines(job, tmp_path):
    (tmp_path / "in").write_text("\n".join(JOB_LINES[:2]), "utf-8")
    assert launch(tmp_path, COMMAND, *job, ranks=3).returncode == 0
    assert output(tmp_path) == JOB_TRANSLATIONS[:2]
