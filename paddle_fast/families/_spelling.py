"""How one library spells a family's weights: their names, and the layout of their matrices."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..engine import _description as d
from ..weights._derived import fused_columns, take_outputs


@dataclass(frozen=True)
class Spelling:
    """A family asks for weights by its own names, and gets records that have the stored ones.

    So an error names a weight, and gives its shape, as the user's file has them.
    """

    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    paddle_layout: bool = True  # Matrices are [in, out], and not [out, in].
    renames: Mapping[str, str] = field(default_factory=dict)  # for re.sub, in order

    def name(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def __contains__(self, name: str) -> bool:
        return self.name(name) in self.tensors

    def root(self, ending: str, usual: str) -> str:
        """Returns the prefix of the name that ends so. It depends on the class that was saved."""
        ending = self.name(ending)
        return next((n.removesuffix(ending) for n in self.tensors if n.endswith(ending)), usual)

    def tied(self, *names: str) -> list[str]:
        """Returns, for each of the tensors that the settings tie together, the stored name to read.

        A checkpoint may store them under any of their names, and the first stored name serves all.
        As in transformers, a tensor that is stored with other values keeps them.
        """
        spelt = list(map(self.name, names))
        shared, *copies = [name for name in spelt if name in self.tensors] or spelt[:1]
        values = self.tensors[shared] if copies else np.empty(0)
        own = [name for name in copies if not np.array_equal(self.tensors[name], values)]
        return [name if name in own else shared for name in spelt]

    def vector(self, name: str, size: int) -> d.Array:
        return d.vector(self.name(name), size)

    def rows(self, name: str, count: int, width: int, first: int = 0) -> d.Array:
        """Describes `count` rows of a table, which has `first` others before them."""
        return d.Array((self.name(name),), ((first + count, width),), lambda table: table[first:])

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False) -> d.Linear:
        weight = d.matrix(self.name(f"{name}.weight"), inputs, outputs, not self.paddle_layout)
        return d.Linear(weight, self.vector(f"{name}.bias", outputs) if bias else None)

    def fused(
        self, name: str, inputs: int, parts: Mapping[str, int], bias: bool, runs: int = 1
    ) -> list[d.Linear]:
        """Cuts a layer into `parts`, which lie in it as `fused_columns` says.

        Paddle's libraries store such a matrix [in, out], even beside others that are [out, in].
        """
        whole = d.linear(self.name(name), inputs, sum(parts.values()), bias, transposed=False)
        return [take_outputs(whole, *part) for part in fused_columns(parts, runs).items()]


def table(name: str, width: int, vocabulary: int) -> d.Matrix:
    """Describes an embedding, or a head of its shape, which every library stores alike."""
    return d.matrix(name, width, vocabulary, transposed=True)
