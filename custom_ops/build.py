"""Compiles the core into one shared library. Needs g++, and no Python package.

python -m custom_ops.build OUTPUT_FOLDER [--strict]
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .toolkit import NoToolkit, Toolkit, find_toolkit, first_error

SOURCES = Path(__file__).resolve().parent
OBJECTS = SOURCES.parent / "build" / "objects"
LIBRARY = "libpaddle_fast_core.so"
NO_CUDA = "no_cuda.txt"  # Why the back end was left out, since pip hides what a build prints.
PADDLE_2_LIBRARIES = ["libcublasLt.so.11", "libcublas.so.11", "libcudnn.so.8"]
WARNINGS = ["-Wall", "-Wextra"]

_X86 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
# By machine, beyond the portable one.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx2": _X86,
        "avx2_vnni": [*_X86, "-mavxvnni"],
        "avx512": [*_X86, "-mavx512f", "-mavx512bw"],
        "avx512_vnni": [*_X86, "-mavx512f", "-mavx512bw", "-mavx512vnni"],
    },
    "aarch64": {"neon": []},
}
# AVX-VNNI changes one kernel, which calls another. cpu/machine.cc takes the rest from AVX2.
AVX_VNNI_SOURCES = ("linear_quantised.isa.cc", "normalize.isa.cc")


class BuildError(RuntimeError):
    """A compiler is missing or has failed."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "g++")


def run(command: list[str]) -> str:
    """Runs a build tool and returns what it printed."""
    english = {**os.environ, "LC_ALL": "C"}
    if shutil.which(command[0]) is None:
        raise BuildError(f"{command[0]} was not found; install g++, or name a compiler in CXX")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=english)
    if done.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Unit:
    """One source file and the command that compiles it."""

    source: Path
    command: tuple[str, ...]

    @property
    def target(self) -> Path:
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        return OBJECTS / f"{self.source.stem}-{key}.o"

    def messages(self) -> str:
        """What the compiler said when it made the object file."""
        return self.target.with_suffix(".log").read_text()

    def compile(self) -> Path:
        """Returns the object file, made again if any file that went into it has changed."""
        target = self.target
        # Written last, so a build that was killed leaves nothing that looks finished.
        inputs = target.with_suffix(".inputs")
        if inputs.exists() and target.exists():
            paths = map(Path, shlex.split(inputs.read_text().replace("\\\n", " "))[1:])
            made = target.stat().st_mtime_ns
            if all(path.exists() and path.stat().st_mtime_ns < made for path in paths):
                return target
        OBJECTS.mkdir(parents=True, exist_ok=True)
        inputs.unlink(missing_ok=True)
        rule = target.with_suffix(".d")
        dependencies = ["-MMD", "-MF", str(rule), "-MT", "object"]
        log = run([*self.command, *dependencies, "-c", str(self.source), "-o", str(target)])
        target.with_suffix(".log").write_text(log)
        inputs.write_text(rule.read_text().replace("object :", "object:"))
        return target


def cpp_command(flags: list[str]) -> tuple[str, ...]:
    # Without contraction, only multiply_add fuses, so every tile shape rounds alike.
    # C++20 lets argument structs be filled by field name; g++ 8 and 9 know it only as c++2a.
    base = ["-std=c++2a", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    return (*compiler(), *base, "-fno-math-errno", f"-I{SOURCES}", *WARNINGS, *flags)


@functools.cache
def has_avx_vnni(*command: str) -> bool:
    """It needs g++ 11 and binutils 2.36, and a system may have one without the other."""
    source = 'asm("{vex} vpdpbusd %ymm0, %ymm1, %ymm2");'
    trial = [*command, "-mavxvnni", "-x", "c++", "-c", "-", "-o", os.devnull]
    return subprocess.run(trial, input=source, capture_output=True, text=True).returncode == 0


def instruction_sets() -> dict[str, list[str]]:
    """Those of the compiler's target, with their flags.

    Narrowest first, and linked in this order: of an inline function that several objects contain,
    the linker keeps the first copy, which must be the one that every processor can run.
    """
    machine = run([*compiler(), "-dumpmachine"]).split("-")[0]
    sets = {"portable": [], **INSTRUCTION_SETS.get(machine, {})}
    if "avx2_vnni" in sets and not has_avx_vnni(*compiler()):
        del sets["avx2_vnni"]
    return sets


def isa_flags(name: str) -> list[str]:
    header = f"cpu/isa_{name.removesuffix('_vnni')}.h"
    flags = instruction_sets()[name]
    # The compiler uses these only where intrinsics ask for them, and cpu/machine.cc guards those.
    if name == "avx512_vnni" and int(run([*compiler(), "-dumpversion"]).split(".")[0]) >= 10:
        flags = [*flags, "-mavx512bf16"]
    return [*flags, f"-DPF_ISA={name}", f'-DPF_ISA_HEADER="{header}"']


def cpu_units(with_cuda: bool) -> list[Unit]:
    per_set = sorted(SOURCES.glob("cpu/*.isa.cc"))
    units, sets = [], instruction_sets()
    for source in [*sorted(SOURCES.glob("core/*/*.cc")), *sorted(SOURCES.glob("cpu/*.cc"))]:
        if source not in per_set:
            switch = ["-DPF_WITH_CUDA"] if with_cuda and source.name == "api.cc" else []
            if "avx2_vnni" in sets and source.name == "machine.cc":
                switch = ["-DPF_WITH_AVX_VNNI"]
            units.append(Unit(source, cpp_command(switch)))
    for name in sets:
        command = cpp_command(isa_flags(name))
        own = [s for s in per_set if name != "avx2_vnni" or s.name in AVX_VNNI_SOURCES]
        units += [Unit(source, command) for source in own]
    return units


def cuda_sources() -> list[Path]:
    return [*sorted(SOURCES.glob("cuda/*.cu")), *sorted(SOURCES.glob("cuda/*.cc"))]


def cuda_units(toolkit: Toolkit) -> list[Unit]:
    targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in toolkit.architectures]
    targets.append("-gencode=arch=compute_{0},code=compute_{0}".format(toolkit.architectures[-1]))
    host = ",".join(["-fPIC", "-fvisibility=hidden", *WARNINGS])
    # nvcc takes C++20 only with g++ 10 or later, so kernels and their headers stay C++17.
    device = [toolkit.nvcc, "-ccbin", toolkit.host_compiler, "-std=c++17", "-O3", f"-I{SOURCES}"]
    device += [*targets, "-Xcompiler", host, "-Xptxas", "-v", "-Wno-deprecated-gpu-targets"]
    headers = [f"-isystem{folder}" for folder in toolkit.headers]
    plain = cpp_command([*headers, f'-DPF_CUBLAS_PATH="{toolkit.cublas}"'])
    return [Unit(s, tuple(device) if s.suffix == ".cu" else plain) for s in cuda_sources()]


def compile_all(units: list[Unit]) -> list[Path]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(Unit.compile, units))


def link(units: list[Unit], output: Path, flags: list[str]) -> None:
    """Compiles the units into `output`, which is replaced whole: a process may have it mapped."""
    objects = map(str, compile_all(units))
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_suffix(f".{os.getpid()}.partial")
    # nodelete: the pool's workers outlive any dlclose.
    options = ["-shared", "-pthread", f"-Wl,-soname,{output.name},-z,nodelete,-z,defs"]
    options.append("-Wl,--exclude-libs,ALL")  # Paddle has a CUDA runtime of its own.
    run([*compiler(), *options, *objects, *flags, "-o", str(partial)])
    partial.replace(output)


def refuse_warnings(units: list[Unit]) -> None:
    """Does the job of -Werror from the kept messages, so that checking costs no second build.

    A kernel that spills registers counts as a warning.
    """
    for unit in units:
        if found := re.search(r".*(warning|[1-9]\d* bytes spill).*", unit.messages()):
            log = unit.target.with_suffix(".log")
            raise BuildError(f"{unit.source}: {found[0].strip()} (see {log})")


def build_with_cuda(output: Path, toolkit: Toolkit) -> list[Unit]:
    """The runtime is linked in and cuBLAS is opened late, so the library loads without either."""
    units = [*cpu_units(with_cuda=True), *cuda_units(toolkit)]
    link(units, output, [f"-L{toolkit.libraries}", "-lcudart_static", "-ldl", "-lrt"])
    return units


def link_aliases(folder: Path) -> None:
    """For engine/_nvidia_wheels.py: libraries that only pass each symbol on to a versioned one."""
    for versioned in PADDLE_2_LIBRARIES:
        name = versioned.rpartition(".")[0]
        partial = folder / f"{name}.{os.getpid()}.partial"
        options = ["-shared", "-nostdlib", f"-Wl,-soname,{name},--filter,{versioned}"]
        run([*compiler(), *options, "-x", "c++", os.devnull, "-o", str(partial)])
        partial.replace(folder / f"{versioned}.alias")


def joined(source: Path, seen: set[Path]) -> str:
    """The source with the headers of its folder written in, so that users compile in one file."""

    def include(line: re.Match[str]) -> str:
        if not (header := source.with_name(line[1])).exists():
            return line[0]
        return "" if header in seen else joined(header, seen)

    seen.add(source)
    text = source.read_text("utf-8").replace("#pragma once\n", "")
    return re.sub(r'#include "(\w+\.h)"\n', include, text)


def build(folder: Path, strict: bool = False) -> str:
    """Fills `folder` with the core and the op shim's sources, and says what was built.

    PADDLE_FAST_CUDA=0 leaves the CUDA back end out, and PADDLE_FAST_CUDA=1 insists on it.
    """
    wanted = os.environ.get("PADDLE_FAST_CUDA")
    try:
        if wanted == "0":
            raise NoToolkit("PADDLE_FAST_CUDA was 0")
        toolkit = find_toolkit(compiler()[-1])
        units = build_with_cuda(folder / LIBRARY, toolkit)
        cuda = f"and the CUDA {toolkit.version} back end (sm_{', sm_'.join(toolkit.architectures)})"
        (folder / NO_CUDA).unlink(missing_ok=True)
    except (NoToolkit, BuildError) as error:
        if wanted == "1" or (strict and isinstance(error, BuildError)):
            raise BuildError(str(error)) from None
        units = cpu_units(with_cuda=False)
        link(units, folder / LIBRARY, [])
        cuda = f"without CUDA: {error}"
        failed = f"its CUDA sources did not compile ({first_error(str(error))})"
        (folder / NO_CUDA).write_text(failed if isinstance(error, BuildError) else str(error))
    if strict:
        refuse_warnings(units)
    link_aliases(folder)
    for header in SOURCES.glob("include/*.h"):
        shutil.copyfile(header, folder / header.name)
    (folder / "paddle_fast_ops.cc").write_text(joined(SOURCES / "ops" / "ops.cc", set()), "utf-8")
    return f"paddle_fast: built the CPU back end ({', '.join(instruction_sets())}) {cuda}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--strict", action="store_true", help="treat warnings as errors")
    arguments = parser.parse_args()
    try:
        print(build(arguments.folder, arguments.strict))
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
