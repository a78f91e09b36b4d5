"""Notices that a part of a layer has been replaced or set anew, cheaply enough for every step."""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any

from paddle import nn

_TABLES = ("_sub_layers", "_parameters", "_forward_pre_hooks", "_forward_post_hooks")

# What a description is read from, besides the classes and those tables.
_ATTRIBUTES = (
    *("activation", "normalize_before", "_epsilon", "_normalized_shape", "_approximate"),
    *("num_heads", "head_dim", "need_weights", "_padding_idx", "_max_norm", "emb_dim", "linear"),
    *("training", "p", "mode", "dropout", "forward", *_TABLES),
)


class Outline:
    """The objects that a layer was made of. It leaves out the layer itself, which holds it."""

    def __init__(self, root: nn.Layer) -> None:
        self._parts = root.sublayers()
        self._owns: list[Any] = list(map(vars, self._parts))
        present = [(own, key) for own in self._owns for key in _ATTRIBUTES if key in own]
        self._holders, self._keys = [own for own, _ in present], [key for _, key in present]
        self._tables = [own[key] for own in (vars(root), *self._owns) for key in _TABLES]
        self._kinds: list[Any] = list(dict.fromkeys(map(type, (root, *self._parts))))
        self._sizes, self._objects = self._read(root)

    def _read(self, root: nn.Layer) -> tuple[list[int], list[Any]]:
        """No loop over the parts is Python's. An attribute that is added changes a size."""
        sizes = [*map(len, self._owns), *map(len, self._tables)]
        objects = [type(root), *map(vars(root).get, _ATTRIBUTES), *map(type, self._parts)]
        objects += map(dict.get, self._holders, self._keys)
        objects += chain.from_iterable(map(dict.values, filter(None, self._tables)))
        for kind in self._kinds:  # A method may be replaced on a class too.
            objects += kind.forward, kind.__call__, *vars(kind).values()
        return sizes, objects

    def fits(self, root: nn.Layer) -> bool:
        sizes, objects = self._read(root)
        return sizes == self._sizes and all(map(is_, objects, self._objects))
