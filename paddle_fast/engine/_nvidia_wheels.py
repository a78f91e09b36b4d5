"""Lets paddlepaddle-gpu 2.6.2 find cuDNN and cuBLAS in NVIDIA's wheels, which the gpu extra brings.

It asks the loader for names without a version, such as libcudnn.so. The wheels have no such files
and are on no search path, and Python cannot set Paddle's flags for the folders. But the loader
first looks among the libraries that are open, so the build makes an alias with each of those names.
An alias would hide the system's library, so it is opened only where Paddle would find none.
"""

from __future__ import annotations

import ctypes
import glob
import os
import sys
import warnings
from pathlib import Path

from ._core import NATIVE

# Paddle looks for each package in these folders. The empty name stands for the loader's own search.
_SEARCHED = {"cublas": [""], "cudnn": ["", "/usr/local/cuda/lib64"]}


def _site(distribution: str) -> Path | None:
    """Finds a distribution's folder on sys.path. Path.glob would raise at an unreadable folder."""
    pattern = f"{distribution}.dist-info"
    return next((Path(site) for site in sys.path if glob.glob(pattern, root_dir=site)), None)


def _opens(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def _lacking(package: str) -> list[Path]:
    """Returns the aliases of the package's libraries that Paddle would not find."""
    return [
        alias
        for alias in NATIVE.glob(f"lib{package}*.alias")
        if not any(_opens(os.path.join(at, Path(alias.stem).stem)) for at in _SEARCHED[package])
    ]


def preload_nvidia_wheels() -> None:
    """Must run before Paddle's first op on a GPU, which looks for the libraries only once."""
    if not _site("paddlepaddle_gpu-2.6.2"):
        return
    for package in _SEARCHED:
        # A wheel for CUDA 12 has a libcudnn.so.8 at the same path.
        if not (site := _site(f"nvidia_{package}_cu11-*")):
            continue
        for alias in _lacking(package):
            if not os.path.exists(library := site / "nvidia" / package / "lib" / alias.stem):
                continue  # The wheel is of another major version.
            try:
                ctypes.CDLL(str(library))
                ctypes.CDLL(str(alias))
            except OSError as error:  # The CPU and the diagnosis must still work.
                warnings.warn(f"{error}; reinstall the wheel that has {library}", stacklevel=3)
