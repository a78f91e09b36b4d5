"""Runs a program in a new process, and captures its output as text."""

import json
import os
import subprocess
import sys

from tests.support import ROOT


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


def in_a_new_process(function, *arguments):
    """Returns the result as JSON. Memory is measured where no other test has left any free."""
    call = f"{function.__name__}(*{arguments!r})"
    code = f"import json; from {function.__module__} import *; print(json.dumps({call}))"
    return json.loads(python(code, cwd=ROOT).stdout.splitlines()[-1])
