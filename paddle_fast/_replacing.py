"""Puts new files in the place of old ones, which a failure leaves as they were."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

# The folder takes no new file, or the old file is a mount point.
_CANNOT_RENAME = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place in `folder` for unfinished files, which nobody else can enter."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        yield Path(name)


def _sync(path: Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _take_after(new: Path, old: Path) -> bool:
    """Gives `new` the permissions of `old`. Returns whether it got the owner and group too."""
    wanted = old.stat()
    with contextlib.suppress(OSError):  # Access control lists are among the attributes.
        for name in {*os.listxattr(new), *(kept := os.listxattr(old))}:
            with contextlib.suppress(OSError):
                if name in kept:
                    os.setxattr(new, name, os.getxattr(old, name))
                else:
                    os.removexattr(new, name)
    with contextlib.suppress(OSError):  # Only root may give a file away, so the group comes first.
        os.chown(new, -1, wanted.st_gid)
        os.chown(new, wanted.st_uid, -1)
    got = new.stat()
    same_group = got.st_gid == wanted.st_gid
    # What one group was allowed must not pass to another.
    if (mode := wanted.st_mode & (0o777 if same_group else 0o707)) != stat.S_IMODE(got.st_mode):
        new.chmod(mode)
    return same_group and got.st_uid == wanted.st_uid


def _overwrite(path: Path, data: bytes) -> None:
    def fill(content: bytes) -> None:
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()
        _sync(path)

    before = path.read_bytes()
    try:
        fill(data)
    except BaseException:
        fill(before)
        raise


def write_file(path: Path, data: bytes) -> None:
    """In one step, unless that would cost the file its owner or its other names."""
    path = path.resolve()
    try:
        with staging(path.parent) as folder:
            new = folder / path.name
            new.write_bytes(data)
            _sync(new)
            if not path.exists() or (_take_after(new, path) and path.stat().st_nlink == 1):
                new.replace(path)
                return
    except OSError as error:
        if error.errno not in _CANNOT_RENAME or not path.exists():
            raise
    _overwrite(path, data)


def move_in(staged: Path, folder: Path, ours: Collection[str], seal: str) -> None:
    """Exchanges the files of `folder` that are named in `ours` for those in `staged`.

    Readers need the file `seal`. It leaves first and comes last, so that none meets a mixture.
    """
    old = [path for path in folder.iterdir() if path.name in ours and not path.is_dir()]
    new = sorted(staged.iterdir(), key=lambda path: path.name == seal)
    for path in new:
        target = folder / path.name
        if os.path.lexists(target) and target not in old:
            raise FileExistsError(
                f"{target} is in the way, and paddle_fast did not write it; move it, or choose "
                "another folder"
            )
        _sync(path)
        if target.exists():
            _take_after(path, target)
    aside = Path(tempfile.mkdtemp(dir=staged))
    moves = [(path, aside / path.name) for path in sorted(old, key=lambda path: path.name != seal)]
    moves += [(path, folder / path.name) for path in new]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        raise
