"""The scheduler and the pool, linked without any model or back end."""

from pathlib import Path

import pytest

from custom_ops import build
from tests.support import processes

PARTS = ("scheduler.cc", "kv_pool.cc", "row_cache.cc")


def test_bookkeeping(tmp_path, pytestconfig):
    if pytestconfig.getoption("sanitizer"):
        pytest.skip("the compiler would run under the sanitizer too")
    units = build.cpu_units(with_cuda=False)
    units = [u for u in units if u.source.name in PARTS or u.source.parent.name == "base"]
    units.append(build.Unit(Path(__file__).with_name("bookkeeping.cc"), build.cpp_command(["-O0"])))
    build.run([*build.compiler(), *map(str, build.compile_all(units)), "-o", str(tmp_path / "run")])
    done = processes.run(tmp_path / "run", check=False)
    assert (done.returncode, done.stdout) == (0, "")
