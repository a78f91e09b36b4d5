"""The package as users get it. Each case compiles the core; the dependencies are this Python's."""

import shutil
import sys
import sysconfig
import venv

import pytest

from tests.support import ROOT, processes

pytestmark = pytest.mark.stress


def run(*command, folder, text=""):
    return processes.run("env", "-u", "PYTHONPATH", *command, cwd=folder, text=text).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed, without anything that was built in it."""
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", folder=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, copy / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        run("git", *step, folder=copy)
    return copy


def sdist(repository):
    code = "from setuptools.build_meta import build_sdist; build_sdist('../dist')"
    run(sys.executable, "-c", code, folder=repository)
    return next(repository.parent.glob("dist/*.tar.gz"))


def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "../dist", ".", folder=repository)
    return next(repository.parent.glob("dist/*.whl"))


def git(repository):
    return f"paddle-fast[cpu] @ git+file://localhost{repository}"


@pytest.mark.parametrize("source", [sdist, wheel, git])
def test_installed_command_translates(source, repository, tmp_path):
    home = tmp_path / "environment"
    venv.create(home)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", "-m", "pip", "install", source(repository), folder=tmp_path)
    shutil.rmtree(repository)

    where = "import paddle_fast; print(paddle_fast.__path__[0])"
    assert run(home / "bin/python", "-c", where, folder=tmp_path) == f"{site / 'paddle_fast'}\n"
    command = [home / "bin/paddle-fast", "translate", "google-t5/t5-small"]
    printed = run(*command, folder=tmp_path, text="The house is wonderful.\n")
    assert printed == "Das Haus ist wunderbar.\n"
