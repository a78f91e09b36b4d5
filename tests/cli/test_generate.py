"""The commands on a decoder-only model."""

import io
import os
import signal
import subprocess
import sys

import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from paddle_fast.generation import _sources
from tests.support import SMOL, byte_llama
from tests.support.byte_llama import user
from tests.support.commands import translated


def test_generate(tmp_path, capsysbinary, monkeypatch):
    model = pf.load(folder := byte_llama.save(tmp_path))

    def run(*arguments, typed=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        main(["generate", str(folder), "--max-new-tokens", "9", *arguments])
        return capsysbinary.readouterr().out.decode()

    def texts(inputs, **options):
        return model.generate(inputs, max_new_tokens=9, **options).texts[0]

    assert run("größe") == run(typed="größe\r\n".encode("utf-8-sig")) == texts("größe")[0] + "\n"
    beams = texts("a", num_beams=3, num_return_sequences=2)
    assert run("a", "--beam-size", "3", "--n-best", "2") == "\n\n".join(beams) + "\n"
    messages = [{"role": "system", "content": "Be brief."}, user("One")]
    (first,) = texts(messages)
    (second,) = texts([*messages, {"role": "assistant", "content": first}, user("Two")])
    assert run("One", "--chat", "--system", "Be brief.") == f"{first}\n"
    assert run("--chat", "--system", "Be brief.", typed=b"One\n\nTwo") == f"{first}\n{second}\n"
    with pytest.raises(SystemExit, match="1"):
        run("One", "--system", "Be brief.")
    assert b"it needs --chat" in capsysbinary.readouterr().err


def test_translate_takes_each_line_as_a_prompt(tmp_path, monkeypatch):
    model = pf.load(folder := byte_llama.save(tmp_path / "model"))
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", 2)
    lines = ["a", "a longer one", "größe", "b", "last"]
    texts = model.generate([f"Say: {line}" for line in lines], max_new_tokens=5).texts
    found = translated(folder, "\n".join(lines), tmp_path, "--max-new-tokens=5", "--prefix=Say: ")
    assert found == [" ".join(text.splitlines()).strip() for (text,) in texts]
    with pytest.raises(ValueError, match=r"would continue each line.*--prefix"):
        model.translate(lines)


def test_translate_names_the_line_that_leaves_no_room(tmp_path, capsys):
    folder = byte_llama.save(tmp_path / "model")
    flags = "--max-new-tokens", "50", "--prefix", "", "--split", "none"
    with pytest.raises(SystemExit):
        translated(folder, "a\n\n" + "x" * 390, tmp_path, *flags)
    error = capsys.readouterr().err
    assert "line 3" in error and "391 tokens" in error


def test_ctrl_c_stops_the_command():
    line = [sys.executable, "-m", "paddle_fast", "generate", SMOL, "Once upon a time"]
    flags = ["--min-new-tokens", "8000", "--max-new-tokens", "8000"]
    # A background job ignores the signal, and its children would too.
    heeding = ["env", "--default-signal=INT", *line, *flags]
    with subprocess.Popen(heeding, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert os.read(child.stdout.fileno(), 1)
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=20)[1]
        finally:
            child.kill()
    assert (child.returncode, errors) == (130, b"paddle-fast: interrupted\n")
