"""`paddle-fast doctor`: what this installation has, and the cure for whatever it lacks."""

from __future__ import annotations

import importlib.util
import os
import subprocess
from collections.abc import Callable
from types import ModuleType

import paddle_fast

from ..ops import _cache, _core
from ..ops._compiler import find_compiler


def _library() -> ModuleType:
    """Imported late, so that the other checks can be made without Paddle."""
    paddle_fast._require_paddle()
    from ..ops import _library

    return _library


def _only_to_build(check: Callable[[], str]) -> Callable[[], str]:
    """What it checks is not missed while the cache has the op library."""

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


def _cuda() -> str:
    in_core = _core.describe()["cuda"] == "1"
    paddle_fast._require_paddle()
    import paddle

    if not paddle.is_compiled_with_cuda():
        return "not used: this Paddle runs on the CPU; for a GPU, install paddlepaddle-gpu instead"
    count = paddle.device.cuda.device_count()
    if not count:
        return "not used: Paddle sees no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    if not in_core:
        raise RuntimeError(
            f"Paddle sees {count} GPU(s), but paddle_fast was built without CUDA; reinstall it "
            "where nvcc and cuBLAS are found"
        )
    return f"{count} GPU(s), CUDA {paddle.version.cuda()}"


def _instruction_set() -> str:
    found = _core.describe()
    return f"{found['isa']} (this CPU runs {found['isas'].replace(',', ', ')})"


@_only_to_build
def _cache_folder() -> str:
    folder = _cache.folder()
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


_CHECKS: dict[str, Callable[[], str]] = {
    "Paddle": lambda: _library().paddle_build(),
    "Compiler": _compiler,
    "CUDA": _cuda,
    "Instruction set": _instruction_set,
    "Threads": lambda: _core.describe()["threads"],
    "Cache folder": _cache_folder,
    "Op library": _op_library,
}


def examine() -> list[str]:
    """Prints a line for each check, and returns the names of those that failed."""
    failed: dict[str, str] = {}
    for name, check in _CHECKS.items():
        try:
            finding = check()
        except Exception as error:  # A broken installation can raise anything.
            cause = next((other for other, text in failed.items() if text == str(error)), None)
            finding = f"unknown; see {cause}" if cause else f"PROBLEM: {error}"
            if cause is None:
                failed[name] = str(error)
        print(f"{name + ':':17}{finding}", flush=True)
    return list(failed)
