import pytest

from benchmarks.driver import Core, HostBuffer
from paddle_fast.engine import _core
from tests.core.arm import ArmCore
from tests.support.core import sanitizers
from tests.support.core.libraries import cuda_core


def pytest_generate_tests(metafunc):
    if "core" in metafunc.fixturenames:
        backend = metafunc.config.getoption("backend")
        targets = _core.describe()["isas"].split(",") if backend == "cpu" else [backend]
        # These differ from another set only in the linear kernel.
        if not metafunc.module.__name__.endswith("test_linear"):
            twins = {"avx2_vnni", "avx512_vnni" if "avx512_bf16" in targets else None}
            targets = [target for target in targets if target not in twins]
        metafunc.parametrize("core", targets, indirect=True)


@pytest.fixture
def core(request, monkeypatch):
    """The core on each instruction set of this machine, or on the back end that was asked for."""
    if request.param in ("emulated", "gpu"):
        return cuda_core(request.param)
    if request.config.getoption("backend") == "neon":
        return ArmCore()
    monkeypatch.setenv("PADDLE_FAST_ISA", request.param)
    assert _core.describe()["isa"] == request.param
    if kind := request.config.getoption("sanitizer"):
        monkeypatch.setattr(HostBuffer, "GUARD", 0)  # It would hide reads beyond a buffer.
        return Core(sanitizers.library(kind))
    return Core(_core.library_path())


@pytest.fixture
def cpu_core(core):
    if core.is_cuda:
        pytest.skip("only the CPU promises this")
    return core


@pytest.fixture
def one_core(core):
    """For tests on ranks: what is exchanged does not depend on the instruction set."""
    if core.paths[0] is None:
        pytest.skip("collectives cannot reach into qemu")
    about = _core.describe()
    if not core.is_cuda and about["isas"].split(",")[0] != about["isa"]:
        pytest.skip("run on the best instruction set")
    return core
