"""`paddle-fast doctor`: what this installation has, and the cure for whatever it lacks."""

from __future__ import annotations

import importlib.util
import os
import subprocess
from collections.abc import Callable
from functools import partial
from types import ModuleType

import paddle_fast

from ..engine import _core, _library_cache
from ..engine._compiler import find_compiler
from . import _trial_process


def _library() -> ModuleType:
    """Imports engine/_library.py late, so that the other checks can be made without Paddle."""
    paddle_fast._require_paddle()
    from ..engine import _library

    return _library


def _only_to_build(check: Callable[[], str]) -> Callable[[], str]:
    """Marks a check whose failure does not matter while the cache has the op library."""

    def lenient() -> str:
        try:
            return check()
        except RuntimeError as error:
            if importlib.util.find_spec("paddle") and _library().is_built():
                return f"not needed, since the op library is built ({error})"
            raise

    return lenient


@_only_to_build
def _compiler() -> str:
    command = [*find_compiler(), "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout.partition("\n")[0]


def _paddle() -> ModuleType:
    paddle_fast._require_paddle()
    return importlib.import_module("paddle")


def _cuda() -> str:
    paddle = _paddle()
    if not paddle.is_compiled_with_cuda():
        return "not used: this Paddle runs on the CPU; for a GPU, install paddlepaddle-gpu instead"
    count = paddle.device.cuda.device_count()
    if not count:
        return "not used: Paddle sees no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    return f"{count} GPU(s), CUDA {paddle.version.cuda()}"


def _cuda_back_end() -> str:
    if _core.describe()["cuda"] == "1":
        return "built"
    if _paddle().get_device().startswith("gpu"):  # A plug-in's device brings its own core.
        raise RuntimeError(_core.why_no_cuda())
    return f"not needed without a GPU ({_core.no_cuda_reason() or 'not built'})"


def _instruction_set() -> str:
    found = _core.describe()
    return f"{found['isa']} (this CPU runs {found['isas'].replace(',', ', ')})"


@_only_to_build
def _cache_folder() -> str:
    folder = _library_cache.folder()
    nearest = next(path for path in [folder, *folder.parents] if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise RuntimeError(
            f"{folder} cannot be written; set PADDLE_FAST_CACHE to a writable folder"
        )
    return str(folder)


def _op_library() -> str:
    library = _library().build()
    _library().load_ops(library)
    return str(library)


def _device(needs_gpu: bool) -> str:
    if (device := _paddle().get_device()) != "cpu":
        return _trial_process.run("first_ops", device)
    if needs_gpu:
        raise RuntimeError("--gpu needs a GPU, but Paddle's device is the CPU; see CUDA")
    return device


def _trial(name: str) -> str:
    return _trial_process.run(name, _paddle().get_device())


_CHECKS: dict[str, Callable[[], str]] = {
    "Paddle": lambda: _library().paddle_build(),
    "Compiler": _compiler,
    "CUDA": _cuda,
    "CUDA back end": _cuda_back_end,
    "Instruction set": _instruction_set,
    "Threads": lambda: _core.describe()["threads"],
    "Cache folder": _cache_folder,
    "Op library": _op_library,
}
_TRIALS: dict[str, Callable[[], str]] = {
    "Generation": partial(_trial, "generation"),
    "Swap": partial(_trial, "swap"),
    "Export, jit": partial(_trial, "jit_load"),
    "Export, predict": partial(_trial, "predictor"),
}


def _report(checks: dict[str, Callable[[], str]], failed: dict[str, str]) -> None:
    """Prints each finding and adds failures to `failed`. Runs no check after an earlier failure."""
    obstacle = next(iter(failed), None)
    for name, check in checks.items():
        try:
            finding = f"unknown; see {obstacle}" if obstacle else check()
        except Exception as error:  # A broken installation can raise anything.
            cause = next((other for other, text in failed.items() if text == str(error)), None)
            finding = f"unknown; see {cause}" if cause else f"PROBLEM: {error}"
            if cause is None:
                failed[name] = str(error)
        print(f"{name + ':':17}{finding}", flush=True)


def examine(gpu: bool) -> list[str]:
    """Prints a line for each check, and returns the names of those that failed."""
    failed: dict[str, str] = {}
    _report(_CHECKS, failed)
    _report({"Device": partial(_device, gpu)}, failed)
    if gpu:
        _report(_TRIALS, failed)
    return list(failed)
