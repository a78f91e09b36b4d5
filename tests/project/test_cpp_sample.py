"""samples/cpp, built as its page says, and run with an empty environment."""

import shutil
import subprocess

import pytest

import paddle_fast as pf
from tests.support import ROOT, recorded, tiny
from tests.support.c_api import FORMAT_2
from tests.support.processes import run


def lines(rows):
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    """The program, after it has been moved with its engine, and the export has been deleted."""
    home = tmp_path_factory.mktemp("cpp")
    pf.export(pf.load(FORMAT_2), home / "my export, 模型")
    source = ROOT / "samples" / "cpp"
    run("cmake", "-S", source, "-B", "build", "-DPADDLE_FAST_EXPORT=my export, 模型", cwd=home)
    run("cmake", "--build", "build", cwd=home)
    shutil.rmtree(home / "my export, 模型")
    return (home / "build").rename(home / "moved") / "decode"


def test_it_needs_neither_python_nor_paddle(decode):
    names = {line.split()[0] for line in run("ldd", decode).stdout.splitlines()}
    ours = {name for name in names if "paddle" in name or "python" in name or "phi" in name}
    assert ours == {"libpaddle_fast_core.so"}


def test_paddlenlp_transformer(decode, tiny_folder, tmp_path):
    model, rows = pf.load(tiny_folder), tiny.ROWS * 5  # more than it reads ahead
    pf.export(model, tmp_path / "out")
    assert model.generate(rows).sequences == tiny.BEST * 5
    printed = run("env", "-i", decode, tmp_path / "out", text=lines(rows)).stdout
    assert printed == lines(best for (best,) in tiny.BEST * 5)
    for words in (["--stream"], ["num_beams=1", "threads=1"]):
        command = ["env", "-i", "PADDLE_FAST_MAX_REQUESTS=2", decode, tmp_path / "out", *words]
        printed = run(*command, text=lines(tiny.ROWS)).stdout
        assert printed == lines(tiny.GREEDY)


@pytest.mark.parametrize("case", ["nlp2-t5", "nlp2-llama"])
def test_ids_are_generates_and_paddlenlps(decode, case, tmp_path):
    model, (inputs, searches) = pf.load(recorded.FOLDER / case), recorded.read(case)
    pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    rows = [ids[mask == 1].tolist() for ids, mask in pairs]
    for options, sequences, _ in searches[:2]:
        assert model.generate(rows, max_new_tokens=9, **options).sequences == sequences
        pf.export(model, tmp_path / "out", max_new_tokens=9, **options)
        printed = run("env", "-i", decode, tmp_path / "out", text=lines(rows)).stdout
        assert printed == lines(hypotheses[0] for hypotheses in sequences)


def test_bad_lines_are_named_and_the_others_keep_their_places(decode):
    row, best = lines(tiny.ROWS[:1]).strip(), lines(tiny.BEST[0])
    text = f"\ufeff{row}\r\n\n5 x\n5 60\n5 99999999999\r\t{row}"
    done = run(decode, FORMAT_2, text=text, check=False)
    assert (done.returncode, done.stdout) == (1, f"{best}\n\n\n\n{best}")
    assert [line.split(":")[1] for line in done.stderr.splitlines()] == [
        f" line {number}" for number in (3, 4, 5)
    ]


def test_a_line_is_answered_before_the_next_arrives(decode):
    with subprocess.Popen([decode, FORMAT_2], stdin=-1, stdout=-1, text=True, bufsize=1) as child:
        for row, best in zip(tiny.ROWS, tiny.BEST, strict=True):
            child.stdin.write(lines([row]))
            assert child.stdout.readline() == lines(best)


def test_damaged_folder_and_full_disk_are_errors(decode, tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "out")
    (folder / "model.pdiparams").write_text("version https://git-lfs.github.com/spec/v1\n")
    done = run(decode, folder, text="5\n", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "model.pdiparams is damaged" in done.stderr
    done = run("sh", "-c", '"$0" "$1" >/dev/full', decode, FORMAT_2, text="5\n", check=False)
    assert (done.returncode, "cannot write the output" in done.stderr) == (1, True)
