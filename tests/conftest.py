import pytest

from . import tiny
from .cuda.libraries import bridge_paddle


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cpu", "neon", "emulated", "gpu"],
        default="cpu",
        help="where the tests in tests/core run; emulated takes Paddle's ops there too",
    )
    parser.addoption(
        "--sanitizer", help="set by tests/core/sanitizers.py for the run that it starts"
    )


def pytest_configure(config):
    if config.getoption("backend") == "emulated":
        bridge_paddle()


@pytest.fixture
def on_cuda(request):
    """Whether Paddle's ops compute with the CUDA back end."""
    import paddle

    return request.config.getoption("backend") == "emulated" or paddle.get_device() != "cpu"


@pytest.fixture
def tiny_folder(tmp_path):
    return tiny.write_folder(tmp_path / "tiny model")
