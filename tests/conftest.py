import pytest

from . import tiny


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["cpu", "neon", "emulated", "gpu"],
        default="cpu",
        help="where the tests in tests/core run",
    )
    parser.addoption(
        "--sanitizer", help="set by tests/core/sanitizers.py for the run that it starts"
    )


@pytest.fixture
def tiny_folder(tmp_path):
    return tiny.write_folder(tmp_path / "tiny model")
