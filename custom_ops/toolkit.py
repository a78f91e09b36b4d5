"""Finds nvcc and cuBLAS."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# Code for 8.0 also runs on 8.6 and 8.9. Later GPUs compile the PTX of the last one.
ARCHITECTURES = ["70", "75", "80", "90"]


class NoToolkit(RuntimeError):
    """Says what is missing."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    root: Path
    libraries: Path
    version: str
    architectures: list[str]
    cublas_headers: Path
    cublas: Path

    @property
    def runtime(self) -> Path:
        return self.libraries / f"libcudart.so.{self.version.split('.')[0]}"


def _ask(nvcc: str, *arguments: str) -> str:
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True)
    return done.stdout + done.stderr


def _find_cublas(root: Path, major: str) -> tuple[Path, Path]:
    """In the toolkit or, since not every toolkit has it, in NVIDIA's wheel."""
    # pip's build isolation hides the environment's packages from sys.path, but not from sysconfig.
    sites = [Path(site, "nvidia") for site in [sysconfig.get_path("purelib"), *sys.path]]
    for home in [root, *(site / name for site in sites for name in (f"cu{major}", "cublas"))]:
        library = next(home.glob(f"lib*/**/libcublas.so.{major}"), None)
        if library and (home / "include" / "cublas_v2.h").exists():
            return home / "include", library.absolute()
    wheel = "nvidia-cublas-cu12" if major == "12" else f"'nvidia-cublas=={major}.*'"
    raise NoToolkit(f"cuBLAS {major} was not found; pip install {wheel}")


def find_toolkit() -> Toolkit:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")
    if nvcc is None:
        raise NoToolkit("nvcc was not found in CUDA_HOME or on the PATH")
    release = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    # nvcc may be a wrapper script, so only it knows where it lives.
    top = re.search(r"#\$ _HERE_=(.*)", _ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    if release is None or top is None or int(release[1]) < 12:
        raise NoToolkit(f"{nvcc} is not a working nvcc of CUDA 12 or later")
    root = Path(top[1]).resolve().parent
    offered = re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))
    chosen = os.environ.get("PADDLE_FAST_CUDA_ARCHS", "").replace(",", " ").split()
    architectures = sorted(chosen, key=lambda name: name.zfill(4)) or [
        name for name in ARCHITECTURES if name in offered
    ]
    version = f"{release[1]}.{release[2]}"
    runtime = next(root.glob("lib*/**/libcudart_static.a"), None)
    if runtime is None:
        raise NoToolkit(f"the toolkit in {root} has no libcudart_static.a")
    return Toolkit(
        nvcc, root, runtime.parent, version, architectures, *_find_cublas(root, release[1])
    )
