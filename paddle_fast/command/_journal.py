"""The lines that a job has finished, kept beside its output until that is written."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._files import is_replaced


class Journal:
    """Each rank appends to a file of its own, and reads all that its machine has.

    Without an output file nothing is kept.
    """

    def __init__(self, output: Path | None, rank: int) -> None:
        self.is_kept = is_replaced(output)
        self._output = output = output if self.is_kept else None
        self._own = output and output.with_name(f"{output.name}.progress{rank}")

    def _files(self) -> list[Path]:
        if self._output is None:
            return []
        pattern = re.escape(self._output.name) + r"\.progress\d+"
        return [path for path in self._output.parent.iterdir() if re.fullmatch(pattern, path.name)]

    def read(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for path in self._files():
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill can cut a line short.
                    entries |= json.loads(line)
        return entries

    def add(self, entries: Mapping[str, Any]) -> None:
        if self._own and entries:
            with self._own.open("a") as file:
                file.write("\n" + json.dumps(entries))

    def remove(self) -> None:
        for path in self._files():
            path.unlink(missing_ok=True)
