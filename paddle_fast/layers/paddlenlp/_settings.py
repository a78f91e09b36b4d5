"""Keeps constructor arguments as attributes, as PaddleNLP does, and refuses idle assignments."""

from __future__ import annotations

from typing import Any

from paddle import nn

from ...base._names import SEARCH_NAMES, right_name, unknown
from ._search import Search

BEAM_SETTINGS = ("beam_size", "max_out_len", "rel_len", "alpha", "diversity_rate")
FUSED_SETTINGS = ("decoding_strategy", "topk", "topp", *BEAM_SETTINGS)
PLAIN_SETTINGS = ("beam_search_version", "output_time_major", *BEAM_SETTINGS)


class HasSettings(nn.Layer):
    """A layer whose search settings are stored in `_search`, and whose sizes are read-only."""

    _SETTINGS: tuple[str, ...] = ()  # These fields of `_search` are attributes of the layer.
    _ATTRIBUTE_PREFIX = ""  # PaddleNLP's class may put this before each name.
    _search: Search

    def _set_read_only(self, **values: object) -> None:
        """Adds attributes that cannot change, since only the constructor acts on them."""
        own = self.__dict__
        own["_read_only"] = {**own.get("_read_only", {}), **values}
        # A subclass may have set these before it called the constructor, which would hide ours.
        for name in (*values, *self._SETTINGS):
            own.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        own, key = vars(self), name.removeprefix(self._ATTRIBUTE_PREFIX)
        if key in self._SETTINGS and "_search" in own:
            return getattr(self._search, key)
        if key in own.get("_read_only", ()):
            return own["_read_only"][key]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        own, key, kind = vars(self), name.removeprefix(self._ATTRIBUTE_PREFIX), type(self)
        if key in self._SETTINGS and "_search" in own:
            self._search.assign(key, value)
        elif key in (fixed := own.get("_read_only", {})):
            if value != fixed[key]:
                raise AttributeError(
                    f"{name} cannot become {value!r}, since the {kind.__name__} was built with "
                    f"{fixed[key]!r}; give it to the constructor of a new one"
                )
        # A misspelt setting is refused, except on a user's subclass, which may have a use for it.
        elif kind.__module__.startswith("paddle_fast.") and (
            key in SEARCH_NAMES or (not name.startswith("_") and right_name(key, self._SETTINGS))
        ):
            raise AttributeError(unknown(kind.__name__, name, [*self._SETTINGS, *fixed]))
        else:
            super().__setattr__(name, value)
