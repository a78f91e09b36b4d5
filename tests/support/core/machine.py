"""Runs Python on a made-up machine of eight cores, whose cgroups are files in a given folder."""

import functools
import os
import subprocess
import sys

from custom_ops import build

# C++ streams open their files with fopen64.
_SOURCE = """
#include <dlfcn.h>
#include <sched.h>
#include <cstdio>
#include <string>
extern "C" FILE* fopen64(const char* path, const char* mode) {
  const std::string name = path;
  const bool made_up = name.rfind("/proc/self/", 0) == 0 || name.rfind("/sys/fs/", 0) == 0;
  const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  return real((made_up ? "." + name : name).c_str(), mode);
}
extern "C" int sched_getaffinity(pid_t, size_t size, cpu_set_t* cores) noexcept {
  CPU_ZERO_S(size, cores);
  for (int core = 0; core < 8; ++core) CPU_SET_S(core, size, cores);
  return 0;
}
"""


@functools.cache
def _library():
    source = build.OBJECTS.parent / f"made_up_machine.{os.getpid()}.cc"
    source.parent.mkdir(exist_ok=True)
    source.write_text(_SOURCE)
    built = source.with_suffix(".so")
    build.run([*build.compiler(), "-shared", "-fPIC", str(source), "-ldl", "-o", str(built)])
    source.unlink()
    return built.replace(source.with_name("made_up_machine.so"))


def run(folder, *arguments, **variables):
    """What `python ARGUMENTS` prints. A sanitizer's runtime stays the first library."""
    variables["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {_library()}"
    variables |= {"PYTHONPATH": str(build.SOURCES.parent), "OPENBLAS_NUM_THREADS": "1"}
    line = [sys.executable, *arguments]
    return subprocess.check_output(line, cwd=folder, env=os.environ | variables, text=True)
