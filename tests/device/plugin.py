"""Builds the plug-in that gives Paddle the emulator's devices.

python -m tests.device.plugin prints the folder to name in CUSTOM_DEVICE_ROOT.
"""

import importlib.util
import os
from pathlib import Path

from custom_ops import build
from tests.support.core import libraries

LIBRARY = libraries.OUTPUT / "plugin" / build.LIBRARY


def build_plugin():
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    command = build.cpp_command(
        [*libraries.FLAGS, "-O1", f"-isystem{paddle / 'include'}", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    )
    units = [build.Unit(source, command) for source in sorted(Path(__file__).parent.glob("*.cc"))]
    linked = [f"-L{paddle / 'libs'}", "-lcommon", "-lphi_core", f"-Wl,-rpath,{paddle / 'libs'}"]
    return libraries.emulated_library(LIBRARY, more=units, libraries=linked).parent


def install():
    """From now on Paddle's default device is emulated:0, here and in child processes."""
    if os.environ.get("CUSTOM_DEVICE_ROOT") != str(LIBRARY.parent):  # A worker inherits it.
        os.environ["CUSTOM_DEVICE_ROOT"] = str(build_plugin())
    import paddle  # Paddle must open the plug-in before anything opens the package's own core.

    assert paddle.get_device() == "emulated:0"


if __name__ == "__main__":
    print(build_plugin())
