import os
import signal
import sys

import paddle
import pytest

from paddle_fast.cli import _trial_process
from paddle_fast.cli._main import main
from paddle_fast.engine import _core
from paddle_fast.engine._compiler import find_compiler
from tests.support.commands import report
from tests.support.processes import python


def doctor(capsys, *flags):
    """The report of a run that must fail."""
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", *flags])
    return report(capsys.readouterr().out)


def test_healthy_installation(capsys, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_THREADS", "1")
    monkeypatch.setenv("PADDLE_FAST_ISA", "portable")
    main(["doctor"])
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
    found = doctor(capsys)
    assert "no-such-g++ was not found; install g++" in found["Compiler"]
    assert "set PADDLE_FAST_CACHE" in found["Cache folder"]


def test_filled_cache_needs_no_compiler(capsys, monkeypatch):
    main(["build"])
    monkeypatch.setenv("CXX", "no-such-g++")
    capsys.readouterr()
    main(["doctor"])
    assert report(capsys.readouterr().out)["Compiler"].startswith("not needed")


def test_empty_compiler_variable_means_the_default(monkeypatch):
    monkeypatch.setenv("CXX", "")
    assert find_compiler() == ["g++"]


def test_without_paddle():
    code = "import sys; sys.modules['paddle'] = None; import paddle_fast.cli._main as c; c.main()"
    done = python(code, "doctor", check=False)
    found = report(done.stdout)
    assert done.returncode == 1
    assert "paddle-fast[cpu]" in found["Paddle"]
    assert found["Op library"] == "unknown; see Paddle"
    assert int(found["Threads"]) >= 1


def pretend(monkeypatch, device, cuda):
    described = _core.describe() | {"cuda": cuda}
    monkeypatch.setattr(_core, "describe", lambda: described)
    monkeypatch.setattr(paddle, "get_device", lambda: device)


def test_gpu_flag_fails_without_a_gpu(capsys, monkeypatch):
    pretend(monkeypatch, "cpu", cuda="1")
    found = doctor(capsys, "--gpu")
    assert found["Device"].startswith("PROBLEM: --gpu needs a GPU")
    assert found["Generation"] == "unknown; see Device"


def test_build_without_cuda_shows_its_reason(capsys, monkeypatch, tmp_path):
    main(["build"])
    (tmp_path / "no_cuda.txt").write_text("nvcc is of CUDA 11.8")
    monkeypatch.setattr(_core, "NATIVE", tmp_path)
    pretend(monkeypatch, "gpu:0", cuda="0")
    line = doctor(capsys)["CUDA back end"]
    assert line.startswith("PROBLEM") and "nvcc is of CUDA 11.8" in line and "pip install" in line
    pretend(monkeypatch, "cpu", cuda="0")
    line = doctor(capsys, "--gpu")["CUDA back end"]
    assert line == "not needed without a GPU (nvcc is of CUDA 11.8)"


# The texts are those of paddlepaddle-gpu 2.6.2.
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            "exit('(PreconditionNotMet) Cannot load cudnn shared library.')",
            ["cannot load cuDNN", "pip install nvidia-cublas-cu11 'nvidia-cudnn-cu11<9'"],
        ),
        (
            "print('The third-party dynamic library (libcublas.so) that', flush=True); os.abort()",
            ["cannot load cuBLAS", "pip install nvidia-cublas-cu11", "crashed (Aborted)"],
        ),
        (
            "print('which is not compatible with Paddle installation with arch: 86'); exit(1)",
            ["no kernels for this GPU"],
        ),
        (
            "print('The GPU compute capability in your current machine is 90, which is not '"
            "'supported by Paddle'); exit('Cannot load cudnn shared library')",
            ["no kernels for this GPU"],
        ),
        ("print('waiting', flush=True); time.sleep(60)", ["no answer in 2 s", "waiting"]),
    ],
)
def test_failure_of_the_first_ops_is_survived(program, expected, capsys, monkeypatch):
    pretend(monkeypatch, "gpu:0", cuda="1")
    monkeypatch.setattr(_trial_process, "_PROGRAM", f"import os, time; {program}")
    monkeypatch.setattr(_trial_process, "_TIMEOUT_SECONDS", 2)
    line = doctor(capsys)["Device"]
    assert [part for part in ["PROBLEM", *expected] if part not in line] == []


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_signal_leaves_no_child_and_no_folder(number, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    child = (
        "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(0.2); "
        f"os.kill(os.getppid(), {number:d}); time.sleep(20)"
    )
    code = (
        f"import signal; signal.signal({number:d}, signal.SIG_DFL); "
        f"from paddle_fast.cli import _trial_process as c; c._PROGRAM = {child!r}; c.run('', '')"
    )
    done = python(code, cwd=tmp_path, check=False, TMPDIR=temporary)
    assert list(temporary.iterdir()) == []
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}")
    assert done.returncode == 128 + number


def test_child_ignores_a_source_folder_that_it_runs_in(monkeypatch, tmp_path):
    (tmp_path / "paddle_fast.py").write_text("raise ImportError('not the installed package')")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.chdir(tmp_path)
    assert _trial_process.run("first_ops", "cpu") == "cpu runs Paddle's ops and ours"
