"""Run as a script in a folder that holds the shim and the core: compiles the op library.

`cpp_extension.load` would do the same through a shell with unquoted paths, and drop the compiler's
messages.
"""

import re
import sys

import paddle
from paddle.utils.cpp_extension import BuildExtension, CppExtension, setup

if __name__ == "__main__":
    flags = ["-std=c++17", "-O1", "-g0", "-DPADDLE_NO_PYTHON"]
    if commit := re.search(r"commit: (\w+)", paddle.inference.get_version()):
        flags.append(f"-DPF_PADDLE_COMMIT={commit[1]}")
    sys.argv[1:] = ["build"]
    setup(
        name="paddle_fast_ops",
        ext_modules=[
            CppExtension(
                sources=["paddle_fast_ops.cc"],
                extra_compile_args={"cxx": flags},
                extra_link_args=["-L.", "-lpaddle_fast_core", "-ldl", "-Wl,-rpath,$ORIGIN"],
            )
        ],
        cmdclass={
            "build_ext": BuildExtension.with_options(output_dir=".", no_python_abi_suffix=True)
        },
    )
