"""Runs a program in a new process, and captures its output as text."""

import os
import subprocess
import sys


def run(*command, text="", cwd=None, check=True, timeout=None, **variables):
    """`text` is the standard input. Each further keyword sets an environment variable."""
    done = subprocess.run(
        list(map(str, command)),
        input=text,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)
