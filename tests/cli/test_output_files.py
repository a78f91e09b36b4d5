"""What `translate` does to the file that `--output` names."""

import io
import os
import runpy
import struct
import sys

import pytest

from paddle_fast.base import _replacing
from paddle_fast.cli import _output
from paddle_fast.cli._journal import Journal
from paddle_fast.cli._main import main
from tests.support import SAMPLES
from tests.support.faults import (
    OTHER_USER,
    access,
    contents,
    files_limited_to,
    needs_root,
    ordinary_user,
)


def write(path, text="new\n"):
    with _output.open_output(path) as add:
        add(text)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").write_text("old text\n")
    return tmp_path / "out"


@pytest.fixture
def translate(tiny_folder, tmp_path):
    (tmp_path / "in").write_text("w7\n")
    command = ["translate", str(tiny_folder), "--input", str(tmp_path / "in"), "--output"]
    return lambda output: main([*command, str(output)])


@needs_root
def test_output_keeps_its_mode_and_owner(out):
    os.chown(out, OTHER_USER, OTHER_USER + 1)
    out.chmod(0o640)
    write(out)
    assert (out.read_text(), access(out)) == ("new\n", (0o640, OTHER_USER, OTHER_USER + 1))


@needs_root
def test_shared_output_is_not_taken_from_its_owner():
    with ordinary_user() as folder:
        os.seteuid(0)
        (folder / "out").write_text("old text\n")
        (folder / "out").chmod(0o666)
        os.seteuid(OTHER_USER)
        write(folder / "out")
        assert (contents(folder), (folder / "out").stat().st_uid) == ({"out": b"new\n"}, 0)


def test_output_keeps_its_access_list_and_gains_none(out):
    # Linux's form of user::rw-, user:OTHER_USER:r--, group::---, mask::r--, other::---.
    entries = [(1, 6, -1), (2, 4, OTHER_USER), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    plain = out.with_name("plain")
    plain.touch()
    try:
        os.setxattr(out, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no access lists")
    write(out)
    assert os.getxattr(out, "system.posix_acl_access") == acl
    os.setxattr(out.parent, "system.posix_acl_default", acl)
    write(plain)
    assert "system.posix_acl_access" not in os.listxattr(plain)


def test_links_to_the_output_stay_links(out):
    hard, symbolic = out.with_name("hard"), out.with_name("symbolic")
    os.link(out, hard)
    symbolic.symlink_to(out.name)
    write(symbolic)
    assert contents(out.parent) == dict.fromkeys(["out", "hard", "symbolic"], b"new\n")
    assert symbolic.is_symlink()


def test_new_text_is_never_where_others_can_read_it(out, monkeypatch):
    out.chmod(0o600)
    sync, seen = _replacing._sync, []

    def watched(path):
        sync(path)
        steps = (step for step in [path, *path.parents] if out.parent in step.parents)
        seen.append(all(step.stat().st_mode & 0o077 for step in steps))

    monkeypatch.setattr(_replacing, "_sync", watched)
    write(out)
    assert seen == [False]


def test_full_disk_keeps_the_old_output(out):
    with pytest.raises(OSError, match=r"cannot write .*out: File too large"), files_limited_to(20):
        write(out, "x" * 21)
    with pytest.raises(OSError, match="File too large"), files_limited_to(20):
        _replacing.write_file(out, io.BytesIO(b"x" * 21))
    assert contents(out.parent) == {"out": b"old text\n"}


def test_full_disk_keeps_the_samples_old_output(out, tiny_folder, monkeypatch):
    out.with_name("in").write_text("w7\n" * 7)
    flags = {
        "--config": tiny_folder / "transformer.yaml",
        "--init_from_params": tiny_folder,
        "--test_file": out.with_name("in"),
        "--output_file": out,
    }
    monkeypatch.setattr(sys, "argv", ["sample", *(f"{k}={v}" for k, v in flags.items())])
    main = runpy.run_path(str(SAMPLES / "translate_file.py"))["main"]
    main()
    with pytest.raises(OSError, match="File too large"), files_limited_to(20):
        main()
    assert out.read_text() == "w6\n" * 7


def test_writable_output_in_a_read_only_folder():
    with ordinary_user() as folder:
        (folder / "out").write_text("old text\n")
        folder.chmod(0o500)
        with pytest.raises(OSError, match="File too large"), files_limited_to(20):
            _replacing.write_file(folder / "out", io.BytesIO(b"x" * 21))
        assert contents(folder) == {"out": b"old text\n"}
        Journal(folder / "out", 0).add(1, 1, {"line": 1})
        write(folder / "out")
        assert contents(folder) == {"out": b"new\n"}


def test_read_only_output_is_refused_before_any_work():
    with ordinary_user() as folder:
        (folder / "out").touch(0o400)
        with pytest.raises(OSError, match="is read-only"), _output.open_output(folder / "out"):
            pytest.fail("the work was begun")


def test_output_may_be_the_input(translate, tmp_path):
    translate(tmp_path / "in")
    assert (tmp_path / "in").read_text() == "w6\n"


@pytest.mark.parametrize("folder", ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"])
@pytest.mark.parametrize("mode", ["ab", "r+b"])
def test_descriptor_is_written_where_it_stands(translate, out, folder, mode):
    with out.open(mode, buffering=0) as log:
        os.set_inheritable(log.fileno(), True)
        log.seek(0, os.SEEK_END)
        out.with_name("link").symlink_to(f"{folder}/{log.fileno()}")
        translate(f"{folder}/{log.fileno()}")
        translate(out.with_name("link"))
        log.write(b"after\n")
    assert out.read_text() == "old text\nw6\nw6\nafter\n"


def test_standard_error_by_name(translate, capfd):
    os.write(2, b"before\n")
    translate("/dev/stderr")
    assert capfd.readouterr().err == "before\nw6\n"


@pytest.mark.parametrize(("mode", "inherited"), [("rb", True), ("ab", False)])
def test_descriptor_that_was_not_given_for_writing_is_refused(
    translate, out, capsys, mode, inherited
):
    with out.open(mode) as file, pytest.raises(SystemExit, match="1"):
        os.set_inheritable(file.fileno(), inherited)
        translate(f"/dev/fd/{file.fileno()}")
    assert "Bad file descriptor" in capsys.readouterr().err
    assert out.read_text() == "old text\n"


def test_named_pipe_is_written_to(translate, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        translate(tmp_path / "pipe")
        assert reader.read() == b"w6\n"
