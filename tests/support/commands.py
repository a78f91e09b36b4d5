"""Runs the `paddle-fast` command, and reads what it prints."""

import sys

from paddle_fast.cli._main import main
from tests.support import processes


def report(text):
    return {name: rest.strip() for name, _, rest in (s.partition(":") for s in text.splitlines())}


def command(*arguments, **options):
    return processes.run(sys.executable, "-m", "paddle_fast", *arguments, **options)


def translated(model, data, folder, *flags):
    """Runs `translate` in this process, from text or bytes to the lines of its output file."""
    (folder / "in").write_bytes(data.encode() if isinstance(data, str) else data)
    files = ["--input", str(folder / "in"), "--output", str(folder / "out")]
    main(["translate", str(model), *files, *flags])
    return (folder / "out").read_text("utf-8").split("\n")[:-1]
