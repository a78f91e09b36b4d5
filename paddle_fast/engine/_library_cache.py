"""Finds the cache of op libraries, and checks who can write to it. Needs no Paddle."""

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
    # A relative path would let the working folder, which may be a stranger's model, supply code.
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "paddle_fast"


def make_entry(entry: Path) -> None:
    """Makes the entry's missing folders, writable only by their owner whatever the umask."""
    for path in [*reversed(entry.parents), entry]:
        if not path.is_dir():
            path.mkdir(0o755, exist_ok=True)


def _why_untrusted(path: Path, named: bool) -> str | None:
    found, home = path.stat(), os.path.expanduser("~")
    # Whoever owns this package or the home folder can run code here anyway.
    owners = [os.stat(own).st_uid for own in (__file__, home) if os.path.exists(own)]
    if not named and (other := {found.st_uid, path.lstat().st_uid} - {0, os.geteuid(), *owners}):
        return f"{path} belongs to the user {other.pop()}"
    writers = stat.S_IWOTH if named else stat.S_IWOTH | stat.S_IWGRP
    with contextlib.suppress(KeyError):
        if path.group() == path.owner():  # Many systems give each user a group of their own.
            writers = stat.S_IWOTH
    # In a sticky folder, such as /tmp, nobody can replace another's files.
    if found.st_mode & writers and not found.st_mode & stat.S_ISVTX:
        return f"other users can write to {path}"
    return None


def require_private(entry: Path, names: Iterable[str] = ()) -> None:
    """Refuses an entry that others can write to or replace, since they could run code here.

    A user who sets PADDLE_FAST_CACHE trusts its owner, its group and the folders above an entry.
    """
    named, home = bool(os.environ.get(_VARIABLE)), Path(os.path.expanduser("~"))
    if home in entry.resolve().parents and not home.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return  # Nobody else can enter.
    above = [] if named else [entry.parent.parent, entry.parent]
    for path in [*above, entry, *(entry / name for name in names)]:
        if reason := _why_untrusted(path, named):
            cure = "" if named else f", or name a cache that you trust in {_VARIABLE}"
            raise RuntimeError(f"{reason}, so no code is loaded from it; make it yours alone{cure}")
