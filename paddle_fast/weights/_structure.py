"""Notices that a sublayer, parameter, hook or setting of a layer has been replaced."""

from __future__ import annotations

from itertools import chain
from operator import is_

from paddle import nn

# These are the dicts in which a Paddle layer keeps its parts.
_TABLES = ("_sub_layers", "_parameters", "_forward_pre_hooks", "_forward_post_hooks")

# A layer's description is read from these attributes of its parts, and from their classes.
_ATTRIBUTES = (
    *("activation", "normalize_before", "_epsilon", "_normalized_shape", "_approximate"),
    *("num_heads", "head_dim", "need_weights", "_padding_idx", "_max_norm", "emb_dim", "linear"),
    *("training", "p", "mode", "dropout", "forward", "merged", "disable_lora", "scaling", *_TABLES),
)


class Structure:
    """The objects that a layer consisted of, which are compared by identity at every call.

    The layer owns this record, so it is passed in each time: a reference to it would be a cycle.
    """

    def __init__(self, root: nn.Layer) -> None:
        self._parts = root.sublayers()
        self._dicts = [part.__dict__ for part in self._parts]
        present = [(own, key) for own in self._dicts for key in _ATTRIBUTES if key in own]
        self._owners, self._keys = [own for own, _ in present], [key for _, key in present]
        self._tables = [own[key] for own in (vars(root), *self._dicts) for key in _TABLES]
        self._classes: list[type[nn.Layer]] = list(dict.fromkeys(map(type, (root, *self._parts))))
        self._sizes, self._objects = self._read(root)

    def _read(self, root: nn.Layer) -> tuple[list[int], list[object]]:
        """The sizes reveal added attributes. For speed, `map` does every loop over the parts."""
        sizes = [*map(len, self._dicts), *map(len, self._tables)]
        objects = [type(root), *map(vars(root).get, _ATTRIBUTES), *map(type, self._parts)]
        objects += map(dict.get, self._owners, self._keys)
        objects += chain.from_iterable(map(dict.values, filter(None, self._tables)))
        for kind in self._classes:  # A method may be replaced on a class too.
            objects += kind.forward, kind.__call__, *vars(kind).values()
        return sizes, objects

    def matches(self, root: nn.Layer) -> bool:
        sizes, objects = self._read(root)
        return sizes == self._sizes and all(map(is_, objects, self._objects))
