"""Builds the CPU core with a sanitizer, and runs tests/core on it."""

import sys

from custom_ops import build
from tests.support import ROOT, processes

# Each kind has its compiler flag, and a runtime that must be the first library of a process.
KINDS = {
    "address": ("address,undefined,float-cast-overflow", "libasan.so"),
    "thread": ("thread", "libtsan.so"),
}


def library(kind):
    return build.OBJECTS.parent / f"{kind}-sanitizer" / build.LIBRARY


def run_tests(kind, *arguments):
    checks, runtime = KINDS[kind]
    flags = [f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-Og", "-g1"]
    flags.append("-D_GLIBCXX_ASSERTIONS")
    units = [build.Unit(u.source, (*u.command, *flags)) for u in build.cpu_units(with_cuda=False)]
    build.link(units, library(kind), flags)
    # Python itself does not link the C++ runtime, whose `throw` the sanitizer looks up at once.
    first = [
        build.run([*build.compiler(), f"-print-file-name={name}"]).strip()
        for name in (runtime, "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(first),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python leaks at exit.
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",  # Its threads are not instrumented.
    }
    line = [sys.executable, "-m", "pytest", "-q", "-x", "-s", f"--sanitizer={kind}", *arguments]
    return processes.run(*line, cwd=ROOT, check=False, **settings)
