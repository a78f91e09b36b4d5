"""Runs Python in a new process."""

import subprocess
import sys


def python(code, *arguments, text=""):
    line = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(line, input=text, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    return done
