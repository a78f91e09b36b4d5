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

# Beside the op library: a line with the Paddle that it was built for, and one with `_INTERFACE`.
STAMP = "paddle_fast_ops.paddle"

# Goes up whenever this package comes to need something that an earlier op library lacks.
_INTERFACE = "interface 2"

_SHIP_A_LIBRARY = (
    "make an op library with `paddle-fast build --output FOLDER` under the same Paddle, ship that "
    "folder, and call paddle_fast.load_ops(FOLDER) first"
)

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


def _require_interpreter() -> None:
    """In a frozen or embedding program, `sys.executable` would start that program again."""
    name = Path(sys.executable or "").name.lower()
    if getattr(sys, "frozen", False) or not name.startswith(("python", "pypy")):
        raise RuntimeError(
            f"paddle_fast compiles its ops with Python, but this program ({sys.executable}) is not "
            f"an interpreter; {_SHIP_A_LIBRARY}"
        )


def _compile(folder: Path) -> None:
    try:
        compiler = shlex.join(find_compiler())
    except RuntimeError as error:
        raise RuntimeError(f"{error}; or {_SHIP_A_LIBRARY}") from None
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
    if not all(path.exists() for path in [*_SOURCES, _SETUP]):
        _require_interpreter()  # Freezing tools leave sources out.
    core = _core.library_path()
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*_SOURCES, _SETUP, core]))
    folder = cache_folder() / f"{paddle_build()}-{digest.hexdigest()[:16]}"
    if (folder / OP_LIBRARY).exists():
        return folder / OP_LIBRARY
    _require_interpreter()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / OP_LIBRARY).exists():
                # A killed build's compiler may still be writing, so its folder is never reused.
                for stale in folder.glob("work*"):
                    shutil.rmtree(stale, ignore_errors=True)
                work = Path(tempfile.mkdtemp(prefix="work", dir=folder))
                _compile(work)
                (folder / STAMP).write_text(f"{paddle_build()}\n{_INTERFACE}\n")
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
    built_for, _, interface = stamp.read_text().strip().partition("\n")
    if built_for != paddle_build():
        return f"was built for Paddle {built_for}, not {paddle_build()}"
    if interface != _INTERFACE:
        return "is from another release of paddle_fast"
    return None


def load_ops(library: str | os.PathLike[str] | None = None) -> None:
    """Makes the ops known to Paddle. A process holds one op library: the first.

    `library` is the result of `paddle-fast build --output`, or its folder. It is native code, so
    name only one that you trust. By default it is the cache's, which is compiled if need be.
    """
    global _registered
    path = None if library is None else Path(library).expanduser().absolute()
    if path and path.is_dir():
        path /= OP_LIBRARY
    if path and (reason := _why_unusable(path)):
        raise RuntimeError(
            f"the op library {path} {reason}; make one with `paddle-fast build --output FOLDER`, "
            "or call load_ops() without it"
        )
    if _registered is None:
        with _registering:
            if _registered is None:
                path = path or build()
                from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

                load_op_meta_info_and_register_op(str(path))
                _registered = path


def load_ops_preferring(library: str | os.PathLike[str] | None) -> None:
    """For the layers' library arguments, which PaddleNLP's scripts fill with a path of theirs."""
    if library is not None and (reason := _why_unusable(Path(library).absolute())):
        warnings.warn(f"the op library {library} {reason}; building one instead", stacklevel=3)
        library = None
    load_ops(library)
