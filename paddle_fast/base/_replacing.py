"""Replaces files in such a way that a failure leaves the old ones as they were."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

# These errors mean that the folder takes no new file, or that the old file is a mount point.
_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)

_STAGING, _ASIDE = ".paddle_fast-partial-", "replaced"
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Tries to lock the folder, and yields whether it did. A process's death frees its locks."""
    with contextlib.ExitStack() as held:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            descriptor = -1
        yield descriptor >= 0


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Makes a private, locked subfolder of `folder` for unfinished files."""
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name, _locked(Path(name)):
        yield Path(name)


def remove_abandoned(folder: Path) -> None:
    """Deletes the staging folders of killed processes, except any that holds replaced files."""
    for path in folder.glob(f"{_STAGING}*"):
        with _locked(path) as abandoned:
            if abandoned and not (path / _ASIDE).exists():
                shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Delays signals that end the process until the block is over, if this is the main thread."""
    in_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in _ENDING_SIGNALS if in_main}
    # A handler that was set outside Python shows as None, and could not be restored.
    handlers = {number: handler for number, handler in found.items() if handler is not None}
    arrived: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for late in arrived:
            signal.raise_signal(late)


def _sync(path: Path) -> None:
    """Flushes a file to the disk. Some file systems report a full disk only then."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy_permissions(new: Path, old: Path) -> bool:
    """Gives `new` the permissions of `old`. Returns whether it got the owner and group too."""
    wanted = old.stat()
    with contextlib.suppress(OSError):  # Access control lists are among the attributes.
        for name in {*os.listxattr(new), *(kept := os.listxattr(old))}:
            with contextlib.suppress(OSError):
                if name in kept:
                    os.setxattr(new, name, os.getxattr(old, name))
                else:
                    os.removexattr(new, name)
    with contextlib.suppress(OSError):  # The group goes first: only root may change the owner.
        os.chown(new, -1, wanted.st_gid)
        os.chown(new, wanted.st_uid, -1)
    got = new.stat()
    same_group = got.st_gid == wanted.st_gid
    # What one group was allowed must not pass to another.
    if (mode := wanted.st_mode & (0o777 if same_group else 0o707)) != stat.S_IMODE(got.st_mode):
        new.chmod(mode)
    return same_group and got.st_uid == wanted.st_uid


def _fill(path: Path, mode: str, data: IO[bytes]) -> None:
    data.seek(0)
    with path.open(mode) as file:
        shutil.copyfileobj(data, file)
        file.truncate()
    _sync(path)


def _overwrite(path: Path, data: IO[bytes]) -> None:
    with tempfile.TemporaryFile() as before:
        with path.open("rb") as old:
            shutil.copyfileobj(old, before)
        before.flush()
        try:
            _fill(path, "r+b", data)
        except BaseException:
            _fill(path, "r+b", before)
            raise


@_uninterrupted()
def write_file(path: Path, data: IO[bytes]) -> None:
    """Writes by an atomic rename, or in place if that would lose the file's owner or hard links."""
    path = path.resolve()
    try:
        with staging(path.parent) as folder:
            new = folder / path.name
            _fill(new, "wb", data)
            if not path.exists() or (_copy_permissions(new, path) and path.stat().st_nlink == 1):
                new.replace(path)
                return
    except OSError as error:
        if error.errno not in _CANNOT_RENAME or not path.exists():
            raise
    _overwrite(path, data)


@_uninterrupted()
def move_in(staged: Path, folder: Path, ours: Collection[str], marker: str) -> None:
    """Exchanges the files of `folder` that are named in `ours` for those in `staged`.

    Readers need the file `marker`. It is removed first and added last, so that no reader sees old
    and new files together.
    """
    old = [path for path in folder.iterdir() if path.name in ours and not path.is_dir()]
    old.sort(key=lambda path: path.name != marker)
    new = sorted(staged.iterdir(), key=lambda path: path.name == marker)
    for path in new:
        target = folder / path.name
        if os.path.lexists(target) and target not in old:
            raise FileExistsError(
                f"{target} is in the way, and paddle_fast did not write it; move it, or choose "
                "another folder"
            )
        _sync(path)
        if target.exists():
            _copy_permissions(path, target)
    (aside := staged / _ASIDE).mkdir()
    moves = [(path, aside / path.name) for path in old]
    moves += [(path, folder / path.name) for path in new]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise
