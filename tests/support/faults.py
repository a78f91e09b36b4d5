"""What goes wrong with files: a full disk, and another user."""

import contextlib
import os
import resource
import tempfile
from pathlib import Path

import pytest

OTHER_USER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@contextlib.contextmanager
def files_limited_to(size):
    """Limits the size of files as `ulimit -f` does, so that a write fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def ordinary_user():
    """Acts as a user other than root, whom permissions bind, and yields that user's folder."""
    before = os.geteuid()
    os.seteuid(before or OTHER_USER)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            yield Path(folder)
    finally:
        os.seteuid(before)


def contents(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}


def access(path):
    found = path.stat()
    return found.st_mode & 0o7777, found.st_uid, found.st_gid
