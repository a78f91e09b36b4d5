"""The plug-in fails a test for each misuse that it exists to show."""

import pytest

from tests.support.processes import python

PRELUDE = """
import ctypes, paddle
here, there = (paddle.to_tensor([[1, 2], [3, 4]], place=f"emulated:{n}") for n in (0, 1))
paddle.set_device("emulated:0")
assert here.T.contiguous().astype("float32").tolist() == [[1, 3], [2, 4]]
"""
MISUSES = {
    "the host touched device memory": "ctypes.string_at(here.data_ptr(), 1)",
    "a launch on another device's stream": "there.T.contiguous()",
    "an access to another device's memory": "(here + there).tolist()",
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_ends_the_process(emulator, message):
    done = python(PRELUDE + MISUSES[message], check=False)
    assert done.returncode != 0
    assert f"emulated GPU fault: {message}" in done.stderr
