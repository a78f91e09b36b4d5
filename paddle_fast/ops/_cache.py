"""Where op libraries are kept, and who may write there. Needs no Paddle."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_VARIABLE = "PADDLE_FAST_CACHE"


def folder() -> Path:
    if named := os.environ.get(_VARIABLE):
        return Path(named).expanduser().absolute()
    # A relative one would let the working folder, which may be a stranger's model, supply code.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "paddle_fast"


def make_entry(entry: Path) -> None:
    """Whatever the umask, only the owner may write to the new folders."""
    for path in [*reversed(entry.parents), entry]:
        if not path.is_dir():
            path.mkdir(0o755, exist_ok=True)


def _is_open_to_others(path: Path) -> bool:
    found, home = path.stat(), os.path.expanduser("~")
    # Whoever owns this package or the home folder can run code here anyway.
    owners = [os.stat(own).st_uid for own in (__file__, home) if os.path.exists(own)]
    if {found.st_uid, path.lstat().st_uid} - {0, os.geteuid(), *owners}:
        return True
    writers = stat.S_IWOTH | stat.S_IWGRP
    with contextlib.suppress(KeyError):
        if path.group() == path.owner():  # Many systems give each user a group of their own.
            writers = stat.S_IWOTH
    # In a sticky folder, such as /tmp, nobody can replace another's files.
    return bool(found.st_mode & writers and not found.st_mode & stat.S_ISVTX)


def require_private(entry: Path, names: Iterable[str] = ()) -> None:
    """Whoever can write to an entry, or put another in its place, can run code in this process.

    To name the cache is to vouch for the folders above an entry.
    """
    above = [] if os.environ.get(_VARIABLE) else [entry.parent.parent, entry.parent]
    for path in [*above, entry, *(entry / name for name in names)]:
        if _is_open_to_others(path):
            raise RuntimeError(
                f"other users can write to {path}, so no code is loaded from it; make it yours "
                f"alone, or set {_VARIABLE} to a folder that is"
            )
