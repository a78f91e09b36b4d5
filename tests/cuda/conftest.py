import pytest


@pytest.fixture(autouse=True)
def only_in_emulation(request):
    if request.config.getoption("backend") != "emulated":
        pytest.skip("needs --backend emulated")
