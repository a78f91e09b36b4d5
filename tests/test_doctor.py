import subprocess
import sys

import paddle
import pytest

from paddle_fast import _cli
from paddle_fast.ops._compiler import find_compiler


def report(text):
    return {name: rest.strip() for name, _, rest in (s.partition(":") for s in text.splitlines())}


def test_healthy_installation(capsys, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_THREADS", "1")
    monkeypatch.setenv("PADDLE_FAST_ISA", "portable")
    _cli.main(["doctor"])
    found = report(capsys.readouterr().out)
    assert found["Paddle"].startswith(paddle.__version__)
    assert found["Instruction set"].startswith("portable (")
    assert found["Threads"] == "1"
    assert found["Op library"].startswith(found["Cache folder"])
    assert "GPU" in found["CUDA"]


def test_each_problem_comes_with_its_cure(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-g++")
    monkeypatch.setenv("PADDLE_FAST_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(SystemExit, match="1"):
        _cli.main(["doctor"])
    found = report(capsys.readouterr().out)
    assert "no-such-g++ was not found; install g++" in found["Compiler"]
    assert "set PADDLE_FAST_CACHE" in found["Cache folder"]


def test_filled_cache_needs_no_compiler(capsys, monkeypatch):
    _cli.main(["build"])
    monkeypatch.setenv("CXX", "no-such-g++")
    capsys.readouterr()
    _cli.main(["doctor"])
    assert report(capsys.readouterr().out)["Compiler"].startswith("not needed")


def test_empty_compiler_variable_means_the_default(monkeypatch):
    monkeypatch.setenv("CXX", "")
    assert find_compiler() == ["g++"]


def test_without_paddle():
    code = "import sys; sys.modules['paddle'] = None; import paddle_fast._cli as c; c.main()"
    done = subprocess.run([sys.executable, "-c", code, "doctor"], capture_output=True, text=True)
    found = report(done.stdout)
    assert done.returncode == 1
    assert "paddle-fast[cpu]" in found["Paddle"]
    assert found["Op library"] == "unknown; see Paddle"
    assert int(found["Threads"]) >= 1
