"""Builds the core with its CUDA back end: for the emulated runtime, or for this machine's GPU."""

import functools

from benchmarks.driver import Core, build_for_gpu
from custom_ops import build
from tests.support import ROOT

EMULATOR = ROOT / "tests" / "cuda"
OUTPUT = build.OBJECTS.parent
FLAGS = ["-x", "c++", "-O2", f"-I{EMULATOR / 'include'}", "-Wno-unknown-pragmas"]
# CUDA code reads shared memory as several types, and a GPU refuses a misaligned load.
FLAGS += ["-fno-strict-aliasing", "-fsanitize=alignment", "-fno-sanitize-recover"]


def emulated_library(output, replacement=None, more=(), libraries=()):
    """`replacement` is compiled instead of the CUDA source of the same name.

    `more` units are linked in, with the `libraries` that they need.
    """
    sources = [
        replacement if replacement and replacement.name == source.name else source
        for source in [*build.cuda_sources(), *sorted(EMULATOR.glob("*.cc"))]
    ]

    def flags(source):
        if source.name == "blas.cc":
            # The stand-in for cuBLAS is in this very library, which the loader finds by its name.
            return [*FLAGS, f'-DPF_CUBLAS_PATH="/{output.name}"']
        # accesses.cc checks each load and store of a kernel.
        checked = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
        return [*FLAGS, *checked] if source.suffix == ".cu" else FLAGS

    units = [*(build.Unit(source, build.cpp_command(flags(source))) for source in sources), *more]
    # The emulated units come first, so that the linker keeps the checked copy of a function that
    # the CPU back end has too.
    linked = [*units, *build.cpu_units(with_cuda=True)]
    build.link(linked, output, ["-fsanitize=alignment", "-ldl", *libraries])
    build.refuse_warnings(units)
    return output


@functools.cache
def paths(backend):
    """Returns the paths of the core and of the library that has its cudaMalloc."""
    if backend == "emulated":
        return (emulated_library(OUTPUT / "emulated" / "libemulated.so"),) * 2
    return build_for_gpu()


def cuda_core(backend):
    return Core(*paths(backend))
