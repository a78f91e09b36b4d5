"""Builds the core with its CUDA back end: for the emulated runtime, or for this machine's GPU."""

import ctypes
import functools
import os
from pathlib import Path

from custom_ops import build, toolkit

from ..core.driver import Core

HERE = Path(__file__).parent
OUTPUT = build.OBJECTS.parent
BRIDGE = HERE / "bridge.cc"


def emulated_library(output, replacement=None):
    """`replacement` is compiled instead of the CUDA source of the same name."""
    flags = ["-x", "c++", "-O2", f"-I{HERE / 'include'}", "-Wno-unknown-pragmas"]
    # CUDA code reads shared memory as several types, and a GPU refuses a misaligned load.
    flags += ["-fno-strict-aliasing", "-fsanitize=alignment", "-fno-sanitize-recover"]
    # The stand-in for cuBLAS is in this very library, which the loader finds by its name.
    flags.append(f'-DPF_CUBLAS_PATH="/{output.name}"')
    sources = [
        replacement if replacement and replacement.name == source.name else source
        for source in [*build.cuda_sources(), *sorted({*HERE.glob("*.cc")} - {BRIDGE})]
    ]
    # accesses.cc checks each load and store of a kernel.
    checked = [*flags, "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
    units = [
        build.Unit(source, build.cpp_command(checked if source.suffix == ".cu" else flags))
        for source in sources
    ]
    # First, so that of a function that the CPU has too, the linker keeps the checked copy.
    build.link([*units, *build.cpu_units(with_cuda=True)], output, ["-fsanitize=alignment", "-ldl"])
    build.refuse_warnings(units)
    return output


@functools.cache
def paths(backend):
    """The core, and the library that has its cudaMalloc."""
    if backend == "emulated":
        return (emulated_library(OUTPUT / "emulated" / "libemulated.so"),) * 2
    found = toolkit.find_toolkit()
    build.build_with_cuda(OUTPUT / "gpu" / build.LIBRARY, found)
    return OUTPUT / "gpu" / build.LIBRARY, found.runtime


def bridge_paddle():
    """From now on Paddle's ops compute on the emulated GPU, here and in child processes."""
    emulated = paths("emulated")[0]
    flags = [f"-I{HERE / 'include'}", f'-DPF_EMULATED_PATH="{emulated}"']
    units, bridge = [build.Unit(BRIDGE, build.cpp_command(flags))], emulated.with_name("bridge.so")
    build.link(units, bridge, ["-ldl"])
    build.refuse_warnings(units)
    ctypes.CDLL(str(bridge), ctypes.RTLD_GLOBAL)
    os.environ["LD_PRELOAD"] = str(bridge)

    # Paddle still sees CPU tensors, so `load` must be told what "auto" means on a GPU.
    from paddle_fast import _model

    pack = _model.pack
    _model.pack = lambda weights, tensors, precision: pack(
        weights, tensors, "16-bit" if precision == "auto" else precision
    )


def cuda_core(backend):
    return Core(*paths(backend))
