"""Finds nvcc, a host compiler that it accepts, and cuBLAS.

NVIDIA's installer, its wheels, conda and Debian each lay a toolkit out in their own way. nvcc knows
its own, so the folders come from its account of a compilation.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

# Code for 8.0 also runs on 8.6 and 8.9. Later GPUs compile the PTX of the last one.
ARCHITECTURES = ["70", "75", "80", "90"]
DEFAULT_HOME = Path("/usr/local/cuda")

_EMPTY_SOURCE = ["-std=c++17", "-E", "-x", "cu", os.devnull]
_GET_ONE = (
    "install CUDA 12 or later from NVIDIA, or with `conda install -c conda-forge cuda-nvcc "
    "libcublas-dev cuda-version=12`, and name its folder in CUDA_HOME"
)


class NoToolkit(RuntimeError):
    """Says what is missing, and how to get it."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    host_compiler: str
    version: str
    architectures: list[str]
    # Debian's are in /usr/include, which is left out: naming it would move it ahead of libstdc++'s
    # folders, whose #include_next then fails.
    headers: list[Path]
    libraries: Path
    cublas: Path

    @property
    def runtime(self) -> Path:
        return self.libraries / f"libcudart.so.{self.version.split('.')[0]}"


def _ask(nvcc: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([nvcc, *arguments], capture_output=True, text=True, errors="replace")


def first_error(output: str) -> str:
    """The line of a compiler's output that says most."""
    found = re.search(r".*(error|fatal) *:.*", output, re.IGNORECASE)
    return (found[0] if found else output.strip().rpartition("\n")[2]).strip()


def _wheels(pattern: str) -> list[Path]:
    # pip's build isolation hides the environment's packages from sys.path, but not from sysconfig.
    sites = [sysconfig.get_path("purelib"), *sys.path]
    folders = [Path(site, "nvidia").absolute() for site in sites]
    # Path.glob would raise at a folder that cannot be read.
    return [folder / name for folder in folders for name in glob.glob(pattern, root_dir=folder)]


def _compilers() -> list[Path]:
    """Each nvcc, the most deliberately chosen first."""
    named = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
    places = [*named, "nvcc", DEFAULT_HOME / "bin" / "nvcc", *_wheels("cu*/bin/nvcc")]
    found = [Path(path) for place in places if (path := shutil.which(str(place)))]
    # Called through a link, as conda has one, nvcc misses the settings that lie beside it.
    return [*dict.fromkeys(p.resolve() if p.resolve().name == "nvcc" else p for p in found)]


def _find_host_compiler(nvcc: Path, preferred: str) -> str:
    """A toolkit refuses any g++ that is newer than itself, so packagers bring an older one."""
    numbered = [shutil.which(f"g++-{number}") for number in range(15, 8, -1)]
    others = [*map(str, nvcc.parent.glob("*-conda-*-g++")), *filter(None, numbered)]
    refusals = []
    for name in [preferred, *others]:
        done = _ask(nvcc, "-ccbin", name, *_EMPTY_SOURCE)
        if done.returncode == 0:
            return name
        refusals.append(first_error(done.stderr))
    raise NoToolkit(
        f"{nvcc} does not work with {preferred} ({refusals[0]}); install a g++ that it supports, "
        "such as the package g++-12"
    )


def _folders(account: str, setting: str) -> list[Path]:
    """Those in nvcc's settings whose names end in `setting`."""
    words = shlex.split(" ".join(re.findall(rf"^#\$ \w*{setting}=(.*)", account, re.MULTILINE)))
    paths = (re.sub("^-(I|L|isystem)", "", word) for word in words)
    return [Path(path).resolve() for path in paths if path]


def _find_cublas(headers: list[Path], libraries: Path, major: str) -> tuple[list[Path], Path]:
    """All the header folders, and the library: the toolkit's or, if it has none, the wheel's."""
    name = f"libcublas.so.{major}"
    has_header = not headers or any((folder / "cublas_v2.h").exists() for folder in headers)
    if has_header and (libraries / name).exists():
        return headers, libraries / name
    for library in _wheels(f"*/lib/{name}"):
        if (library.parents[1] / "include" / "cublas_v2.h").exists():
            return [*headers, library.parents[1] / "include"], library
    wheel = "nvidia-cublas-cu12" if major == "12" else f"'nvidia-cublas=={major}.*'"
    raise NoToolkit(
        f"cuBLAS {major} was not found; pip install {wheel}, or add conda's libcublas-dev"
    )


def _examine(nvcc: Path, compiler: str) -> Toolkit:
    release = re.search(r"release ((\d+)\.\d+)", _ask(nvcc, "--version").stdout)
    if release is None:
        raise NoToolkit(f"{nvcc} does not tell its version; {_GET_ONE}")
    version, major = release.groups()
    if int(major) < 12:
        raise NoToolkit(f"{nvcc} is of CUDA {version}, which is too old; {_GET_ONE}")
    host = _find_host_compiler(nvcc, compiler)
    account = _ask(nvcc, "-ccbin", host, "--dryrun", *_EMPTY_SOURCE).stderr
    headers = _folders(account, "INCLUDES")
    # The wheels' nvcc names lib64, although their folder is lib.
    folders = [*_folders(account, "LIBRARIES"), *(path.with_name("lib") for path in headers)]
    libraries = next((path for path in folders if (path / "libcudart_static.a").exists()), None)
    if libraries is None:
        raise NoToolkit(f"the toolkit of {nvcc} has no libcudart_static.a; {_GET_ONE}")
    offered = re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch").stdout)
    chosen = os.environ.get("PADDLE_FAST_CUDA_ARCHS", "").replace(",", " ").split()
    architectures = sorted(chosen, key=lambda name: name.zfill(4)) or [
        name for name in ARCHITECTURES if name in offered
    ]
    headers, cublas = _find_cublas(headers, libraries, major)
    return Toolkit(str(nvcc), host, version, architectures, headers, libraries, cublas)


def find_toolkit(compiler: str = "g++") -> Toolkit:
    """The first that will do: Paddle's users often keep a CUDA 11 beside a later one."""
    reasons = []
    for nvcc in _compilers():
        try:
            return _examine(nvcc, compiler)
        except NoToolkit as error:
            reasons.append(str(error))
    absent = f"nvcc was not found in CUDA_HOME, on the PATH or in {DEFAULT_HOME}; {_GET_ONE}"
    raise NoToolkit(". Also, ".join(dict.fromkeys(reasons)) or absent)
