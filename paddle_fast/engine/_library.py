"""Builds the op library against the installed Paddle, caches it, and registers its ops."""

from __future__ import annotations

import ctypes
import functools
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

from ..base import _digests, _replacing
from . import _core, _interruption, _library_cache
from ._compiler import find_compiler

OP_LIBRARY = "paddle_fast_ops.so"

# This file lies beside the op library. Its lines are the Paddle that the library was built for,
# `_INTERFACE`, and the digests of the library and the core.
STAMP = "paddle_fast_ops.paddle"

_LOADED = (OP_LIBRARY, _core.LIBRARY.name, STAMP)
# The op library is built from these. They go with it, for C and C++ programs.
SOURCES = ("paddle_fast_ops.cc", "paddle_fast_model.h", "paddle_fast.h")
FILES = (*_LOADED, *SOURCES)

# Raise this number whenever the package comes to need something that older op libraries lack.
_INTERFACE = "interface 6"

_SHIP_A_LIBRARY = (
    "make an op library with `paddle-fast build --output FOLDER` under the same Paddle, ship that "
    "folder, and call paddle_fast.load_ops(FOLDER) first"
)

_SETUP = Path(__file__).with_name("_setup_shim.py")
_SOURCES = [_core.NATIVE / name for name in SOURCES]

_registering = threading.Lock()
_registered: Path | None = None


def paddle_build() -> str:
    kind = f"cuda{paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "cpu"
    return f"{paddle.version.full_version}-{kind}-{paddle.version.commit[:12]}"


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
        [sys.executable, _SETUP.name],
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


def _files(library: Path) -> list[Path]:
    """Returns the paths of `_LOADED` beside an op library, which itself may have been renamed."""
    return [library, *map(library.with_name, _LOADED[1:])]


def _stamp(library: Path) -> list[str]:
    return [paddle_build(), _INTERFACE, *map(_digests.of_file, _files(library)[:-1])]


def _why_unusable(library: Path) -> str | None:
    """Checks a library before it is loaded, since loading a truncated one ends the process."""
    if os.path.isdir(library.parent) and not os.access(library.parent, os.X_OK):
        return "is in a folder that is closed to this user"
    if not os.path.isfile(library):
        return "does not exist"
    if not all(map(os.path.isfile, _files(library))):
        return f"lacks {STAMP} or the core, which `paddle-fast build` puts beside it"
    try:
        found = library.with_name(STAMP).read_text(errors="replace").splitlines()
        due = _stamp(library)
    except OSError as error:
        return f"cannot be read ({error})"
    if found and found[0] != due[0]:
        return f"was built for Paddle {found[0]}, not {due[0]}"
    if found and found[1:2] != due[1:2]:
        return "is from another release of paddle_fast"
    if found != due:
        return f"is damaged: it or the core beside it does not match the digests in {STAMP}"
    return None


def _build_into(entry: Path) -> None:
    # A killed build's compiler may still be writing, so its folder is never reused.
    for stale in entry.glob("work*"):
        shutil.rmtree(stale, ignore_errors=True)
    work = Path(tempfile.mkdtemp(prefix="work", dir=entry))
    _compile(work)
    (work / STAMP).write_text("\n".join(_stamp(work / OP_LIBRARY)) + "\n")
    for path in _files(work / OP_LIBRARY):
        path.chmod(path.stat().st_mode & 0o755)
        path.replace(entry / path.name)
    shutil.rmtree(work)


def _cache_path() -> Path:
    """Returns the cache's path for the op library of this Paddle and these sources."""
    if not all(path.exists() for path in [*_SOURCES, _SETUP]):
        _require_interpreter()  # Freezing tools leave sources out.
    digests = map(_digests.of_file, [*_SOURCES, _SETUP, _core.library_path()])
    key = hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
    return _library_cache.folder() / f"{paddle_build()}-{key}" / OP_LIBRARY


def is_built() -> bool:
    return _why_unusable(_cache_path()) is None


def build() -> Path:
    """Returns the cache's op library, and first compiles it if it is missing or damaged."""
    library = _cache_path()
    entry = library.parent
    if reason := _why_unusable(library):
        _require_interpreter()
        try:
            _library_cache.make_entry(entry)
            _library_cache.require_private(entry)
            with FileLock(entry / "lock", mode=0o644):
                if _why_unusable(library):
                    _build_into(entry)
        except OSError as error:
            raise RuntimeError(
                f"the op library {library} {reason}, and cannot be built there ({error}); "
                "set PADDLE_FAST_CACHE to a writable folder"
            ) from error
    _library_cache.require_private(entry, _LOADED)
    return library


def write_library(staged: Path) -> None:
    """Copies this process's op library, or else the cache's, with the files that belong to it."""
    library = _registered if _registered and not _why_unusable(_registered) else build()
    # A frozen program has the sources only in the built folder that it has loaded.
    sources = [own if own.exists() else library.with_name(own.name) for own in _SOURCES]
    for source, name in zip([*_files(library), *sources], FILES, strict=True):
        shutil.copyfile(source, staged / name)
    if reason := _why_unusable(staged / OP_LIBRARY):
        raise OSError(f"the copy of {library} {reason}")


def copy_library(folder: Path) -> Path:
    """Puts the op library into `folder`, replacing an earlier copy."""
    folder.mkdir(parents=True, exist_ok=True)
    _replacing.remove_abandoned(folder)
    with _replacing.staging(folder) as staged:
        write_library(staged)
        _replacing.move_in(staged, folder, FILES if (folder / STAMP).exists() else (), STAMP)
    return folder / OP_LIBRARY


def _refuse_earlier_core() -> None:
    """Every op library binds to the first core in the process, and an old one lacks our fields."""
    try:
        first = ctypes.CDLL(_core.LIBRARY.name, os.RTLD_NOLOAD)
    except OSError:  # None has been loaded.
        return
    if not hasattr(first, "pf_session_open"):
        raise RuntimeError(
            "this process has loaded the op library of an earlier release, which cannot serve this "
            "one; call paddle_fast.load_ops() before loading it"
        )


def load_ops(library: str | os.PathLike[str] | None = None) -> None:
    """Makes the ops known to Paddle. A process keeps the first op library that it loads.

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
                _refuse_earlier_core()
                path = path or build()
                from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

                load_op_meta_info_and_register_op(str(path))
                _interruption.install(path)
                _registered = path


@functools.cache
def opened_ops() -> ctypes.CDLL:
    """The functions of the op library that has been loaded, and of its core."""
    return ctypes.CDLL(str(_registered))


def load_ops_preferring(library: str | os.PathLike[str] | None) -> None:
    """Loads a layer's library argument, or warns and builds ours if that is PaddleNLP's library."""
    if library is not None and (reason := _why_unusable(Path(library).absolute())):
        warnings.warn(f"the op library {library} {reason}; building one instead", stacklevel=3)
        library = None
    load_ops(library)
