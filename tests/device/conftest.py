import ctypes

import pytest

from tests.device.plugin import LIBRARY


@pytest.fixture(autouse=True)
def only_on_a_device(on_cuda):
    if not on_cuda:
        pytest.skip("needs a GPU, or --backend plugin")


@pytest.fixture
def emulator(request):
    """The emulated runtime, for what no real GPU shows."""
    if request.config.getoption("backend") != "plugin":
        pytest.skip("needs --backend plugin")
    return ctypes.CDLL(str(LIBRARY))


@pytest.fixture
def second():
    """The name of a device that is not Paddle's current one."""
    import paddle  # pytest imports this file before the plug-in is installed.

    kind = paddle.get_device().partition(":")[0]
    if kind == "gpu" and paddle.device.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return f"{kind}:1"
