"""Runs one of doctor's trials in a process of its own, which a device's fault may end or hang."""

from __future__ import annotations

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A driver may first have to compile the kernels for a GPU that is newer than they are.
_TIMEOUT_SECONDS = 180
_CHARACTERS = 400  # Only the end of an error is shown: Paddle's summary follows its trace.
_FINDING = "finding.txt"

# With the parent's path, the child imports this package and not a source folder that it runs in.
_PROGRAM = "import sys; sys.path[:] = {path!r}; import {module} as m; m.main(*sys.argv[1:])"

_WHEELS = (
    "For paddlepaddle-gpu 2.6.2, pip install nvidia-cublas-cu11 'nvidia-cudnn-cu11<9', as the gpu "
    "extra does; for another build, put that library's folder on LD_LIBRARY_PATH"
)

# The keys match what Paddle or CUDA prints. Missing kernels come first: they cause the others too.
_CURES = {
    r"not compatible with Paddle installation with arch|Mismatched GPU Architecture"
    r"|compute capability in your current machine is \d+, which is not supported": (
        "This build of Paddle has no kernels for this GPU; install one that has"
    ),
    r"Cannot load cudnn|library \(libcudnn": f"Paddle cannot load cuDNN. {_WHEELS}",
    r"library \(libcublas": f"Paddle cannot load cuBLAS. {_WHEELS}",
    r"driver version is insufficient": (
        "The driver is older than the CUDA toolkit; update it, or reinstall paddle_fast with "
        "CUDA_HOME at a toolkit of the version that nvidia-smi shows"
    ),
}


def _failure(output: str, ending: str) -> RuntimeError:
    """`ending` says how the child ended, unless it was by an exception."""
    last = output.strip().rpartition("\n")[2][-_CHARACTERS:]
    cure = next((cure for sign, cure in _CURES.items() if re.search(sign, output)), None)
    return RuntimeError(f"{cure} ({ending}{last})" if cure else ending + last)


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turns the signals that would end the process into SystemExit, so that clean-up runs."""
    fatal = [n for n in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def run(trial: str, device: str) -> str:
    """Runs the function of _trials.py that has this name, and returns its finding."""
    program = _PROGRAM.format(path=sys.path, module=__name__)
    with _exit_on_signals(), tempfile.TemporaryDirectory(prefix="paddle_fast") as folder:
        command, log = [sys.executable, "-c", program, trial, device, folder], Path(folder, "log")
        try:
            with log.open("wb") as file:
                code = subprocess.run(
                    command, stdout=file, stderr=file, timeout=_TIMEOUT_SECONDS
                ).returncode
        except subprocess.TimeoutExpired:
            ending = f"no answer in {_TIMEOUT_SECONDS} s; its last line: "
        else:
            if code == 0:
                return Path(folder, _FINDING).read_text()
            ending = f"crashed ({signal.strsignal(-code)}); its last line: " if code < 0 else ""
        raise _failure(log.read_text(errors="replace"), ending)


def main(trial: str, device: str, folder: str) -> None:
    """Runs in the child process."""
    import paddle

    from . import _trials

    paddle.disable_signal_handler()  # Its trace would bury the cause of an abort.
    try:
        paddle.set_device(device)
        Path(folder, _FINDING).write_text(getattr(_trials, trial)(device, Path(folder)))
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
