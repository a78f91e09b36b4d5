"""The cache of op libraries, with a stand-in for the compiler."""

import errno
import os
import shutil

import pytest

import paddle_fast as pf
from paddle_fast.engine import _core, _library
from tests.support.faults import OTHER_USER, contents, needs_root

FILES = ["paddle_fast_ops.so", "libpaddle_fast_core.so", "paddle_fast_ops.paddle"]
DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size - 5),
    "emptied": lambda path: os.truncate(path, 0),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """A default cache of the test's own. Returns the folders in which something was compiled."""
    pf.load_ops()  # The stand-in must never be loaded.
    folders = []

    def compile_in(folder):
        folders.append(folder)
        (folder / FILES[0]).write_text("an op library")
        shutil.copyfile(_core.LIBRARY, folder / FILES[1])

    monkeypatch.setattr(_library, "_compile", compile_in)
    monkeypatch.setenv("HOME", str(tmp_path))
    tmp_path.chmod(0o755)
    for name in ("PADDLE_FAST_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folders


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_damaged_entry_is_built_again_but_a_named_one_is_refused(builds, name, how):
    entry = _library.build().parent
    whole = contents(entry)
    DAMAGE[how](entry / name)
    with pytest.raises(RuntimeError, match=r"(is damaged|lacks|does not exist).*paddle-fast build"):
        pf.load_ops(entry)
    assert _library.build() == _library.build() == entry / FILES[0]
    assert (contents(entry), len(builds)) == (whole, 2)


def test_read_only_cache_serves_until_it_is_damaged(monkeypatch):
    def lock(path, **_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    library = _library.build()
    monkeypatch.setattr(_library, "FileLock", lock)  # The first thing that is written.
    assert _library.build() == library
    DAMAGE["cut"](library)
    with pytest.raises(RuntimeError, match=r"is damaged.*set PADDLE_FAST_CACHE to a writable"):
        _library.build()


def test_only_the_owner_can_write_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        _library.build()
    finally:
        os.umask(before)
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o022]


@pytest.mark.parametrize("how", ["mode", pytest.param("owner", marks=needs_root)])
@pytest.mark.parametrize("level", range(4))
def test_what_another_user_can_replace_is_not_loaded(level, how):
    library = _library.build()
    path = [library, *library.parents][level]
    if how == "mode":
        path.chmod(0o757)
    else:
        os.chown(path, OTHER_USER, -1)
    with pytest.raises(RuntimeError, match=f"{path}(, | belongs to the user {OTHER_USER}, )so no"):
        _library.build()


@needs_root
def test_named_cache_may_be_shared_but_not_with_everyone(monkeypatch):
    library = _library.build()
    monkeypatch.setenv("PADDLE_FAST_CACHE", str(library.parents[1]))
    os.chown(library.parent, OTHER_USER, OTHER_USER + 1)
    library.parent.chmod(0o775)
    assert _library.build() == library
    library.parent.chmod(0o777)
    with pytest.raises(RuntimeError, match="other users can write"):
        _library.build()


def test_private_home_protects_what_is_in_it(tmp_path):
    library = _library.build()
    library.parents[2].chmod(0o777)
    tmp_path.chmod(0o700)
    assert _library.build() == library


def test_open_folder_serves_if_it_is_sticky_or_named(monkeypatch):
    library = _library.build()
    library.parents[2].chmod(0o1777)
    assert _library.build() == library
    library.parents[1].chmod(0o777)
    monkeypatch.setenv("PADDLE_FAST_CACHE", "~/.cache/paddle_fast")
    assert _library.build() == library


def test_working_folder_is_never_the_default_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert _library.build().parents[1] == tmp_path / ".cache" / "paddle_fast"
