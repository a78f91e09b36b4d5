import ctypes

import pytest

from tests.support.core import libraries


@pytest.fixture(autouse=True)
def only_in_emulation(request):
    if request.config.getoption("backend") != "emulated":
        pytest.skip("needs --backend emulated")


@pytest.fixture
def gpu():
    return libraries.cuda_core("emulated")


@pytest.fixture
def runtime():
    library = ctypes.CDLL(libraries.paths("emulated")[0])
    library.emulatedLoadedBytes.argtypes = [ctypes.c_void_p]
    library.emulatedLoadedBytes.restype = ctypes.c_int64
    return library
