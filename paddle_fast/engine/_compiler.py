"""Finds the compiler of the op library. Needs no Paddle."""

from __future__ import annotations

import os
import shlex
import shutil


def find_compiler() -> list[str]:
    """Returns the compiler's command, which may have several words, such as `ccache g++`."""
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if shutil.which(command[0]) is None:
        raise RuntimeError(
            f"paddle_fast compiles its ops on first use, but {command[0]} was not found; install "
            "g++, or name a compiler in CXX"
        )
    return command
