import pytest

from tests.device import plugin
from tests.support import tiny


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cpu", "neon", "emulated", "plugin", "gpu"],
        default="cpu",
        help="where the tests in tests/core run; plugin gives Paddle the emulator's devices",
    )
    parser.addoption(
        "--sanitizer", help="set by tests/support/core/sanitizers.py for the run that it starts"
    )


def pytest_configure(config):
    if config.getoption("backend") == "plugin":
        plugin.install()


@pytest.fixture
def on_cuda():
    """Whether Paddle's ops compute with the CUDA back end."""
    import paddle

    return paddle.get_device() != "cpu"


@pytest.fixture
def tiny_folder(tmp_path):
    return tiny.write_folder(tmp_path / "tiny model")
