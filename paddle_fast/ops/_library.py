"""Builds the op library against the installed Paddle, caches it, and registers its ops."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import paddle
from filelock import FileLock

from . import _core
from ._compiler import find_compiler

OP_LIBRARY = "paddle_fast_ops.so"

# Beside the op library: the Paddle that it was built for. Any other one dies on loading it.
STAMP = "paddle_fast_ops.paddle"

_SETUP = Path(__file__).with_name("_setup_shim.py")
_SOURCES = [_core.NATIVE / "ops.cc", _core.NATIVE / "paddle_fast.h"]

_registering = threading.Lock()
_registered: Path | None = None


def paddle_build() -> str:
    kind = f"cuda{paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "cpu"
    return f"{paddle.version.full_version}-{kind}-{paddle.version.commit[:12]}"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PADDLE_FAST_CACHE") or Path(home, "paddle_fast")).absolute()


def _cuda_flags() -> list[str]:
    """The shim asks Paddle for its stream, and that part of Paddle's headers needs CUDA's."""
    built_with = _core.NATIVE / "cuda_home.txt"
    if not (paddle.is_compiled_with_cuda() and built_with.exists()):
        return []
    headers = Path(os.environ.get("CUDA_HOME") or built_with.read_text(), "include")
    if not (headers / "cuda_runtime.h").exists():
        raise RuntimeError(f"{headers} has no cuda_runtime.h; set CUDA_HOME to a CUDA toolkit")
    return ["-DPADDLE_WITH_CUDA", f"-isystem{headers}", f"-isystem{headers / 'cccl'}"]


def _compile(folder: Path) -> None:
    compiler = shlex.join(find_compiler())
    for source in [*_SOURCES, _core.library_path(), _SETUP]:
        shutil.copyfile(source, folder / source.name)
    done = subprocess.run(
        [sys.executable, _SETUP.name, *_cuda_flags()],
        cwd=folder,
        # Paddle keeps build records under the home folder unless it is told otherwise.
        env={**os.environ, "CXX": compiler, "PADDLE_EXTENSION_DIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode != 0:
        log = folder / "build.log"
        log.write_bytes(done.stdout)
        raise RuntimeError(f"compiling the ops for Paddle {paddle_build()} failed; see {log}")


def build() -> Path:
    """The op library for this Paddle and these sources, compiled unless it is in the cache."""
    core = _core.library_path()
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*_SOURCES, _SETUP, core]))
    folder = cache_folder() / f"{paddle_build()}-{digest.hexdigest()[:16]}"
    if (folder / OP_LIBRARY).exists():
        return folder / OP_LIBRARY
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / OP_LIBRARY).exists():
                # A killed build's compiler may still be writing, so its folder is never reused.
                for stale in folder.glob("work*"):
                    shutil.rmtree(stale, ignore_errors=True)
                work = Path(tempfile.mkdtemp(prefix="work", dir=folder))
                _compile(work)
                (folder / STAMP).write_text(paddle_build())
                (work / core.name).replace(folder / core.name)
                # Last, and in one step: its presence says that the folder is complete.
                (work / OP_LIBRARY).replace(folder / OP_LIBRARY)
                shutil.rmtree(work)
    except OSError as error:
        raise RuntimeError(
            f"cannot build the ops in {folder} ({error}); "
            "set PADDLE_FAST_CACHE to a writable folder"
        ) from error
    return folder / OP_LIBRARY


def copy_library(folder: Path) -> Path:
    """Puts the op library, and the two files that belong beside it, into `folder`."""
    built = build()
    folder.mkdir(parents=True, exist_ok=True)
    for name in [OP_LIBRARY, STAMP, _core.LIBRARY.name]:
        # A new file, since a running process may have the old one mapped.
        (folder / name).unlink(missing_ok=True)
        shutil.copyfile(built.with_name(name), folder / name)
    return folder / OP_LIBRARY


def _why_unusable(library: Path) -> str | None:
    stamp = library.with_name(STAMP)
    if not library.is_file():
        return "does not exist"
    if not (stamp.is_file() and library.with_name(_core.LIBRARY.name).is_file()):
        return f"is not from `paddle-fast build`, which puts {STAMP} and the core beside it"
    if stamp.read_text() != paddle_build():
        return f"was built for Paddle {stamp.read_text()}, not {paddle_build()}"
    return None


def register(prebuilt: str | os.PathLike[str] | None = None) -> None:
    """Makes the ops known to Paddle. A process holds one op library: the first."""
    global _registered
    library = None if prebuilt is None else Path(prebuilt).absolute()
    if library and (reason := _why_unusable(library)):
        warnings.warn(f"the op library {library} {reason}; building one instead", stacklevel=3)
        library = None
    with _registering:
        if _registered is None:
            library = library or build()
            from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

            load_op_meta_info_and_register_op(str(library))
            _registered = library
