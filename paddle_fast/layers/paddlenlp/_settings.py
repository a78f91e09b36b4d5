"""Constructor arguments as attributes, as in PaddleNLP. An assignment acts or is refused."""

from __future__ import annotations

from typing import Any

from paddle import nn

from ...base._names import SEARCH_NAMES, right_name, unknown
from ._search import Search

BEAM_SETTINGS = ("beam_size", "max_out_len", "rel_len", "alpha", "diversity_rate")
FUSED_SETTINGS = ("decoding_strategy", "topk", "topp", *BEAM_SETTINGS)
PLAIN_SETTINGS = ("beam_search_version", "output_time_major", *BEAM_SETTINGS)


class HasSettings(nn.Layer):
    _SETTINGS: tuple[str, ...] = ()  # those of `_search` that this class has
    _NAME_START = ""  # which PaddleNLP's class may put before each name
    _search: Search

    def _fix(self, **values: Any) -> None:
        """Attributes that only the constructor acts on."""
        own: Any = vars(self)
        own["_fixed"] = {**own.get("_fixed", {}), **values}
        # A subclass may have set some before it called the constructor.
        for name in (*values, *self._SETTINGS):
            own.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        own, key = vars(self), name.removeprefix(self._NAME_START)
        if key in self._SETTINGS and "_search" in own:
            return getattr(self._search, key)
        if key in own.get("_fixed", ()):
            return own["_fixed"][key]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        own, key, kind = vars(self), name.removeprefix(self._NAME_START), type(self)
        if key in self._SETTINGS and "_search" in own:
            self._search.assign(key, value)
        elif key in (fixed := own.get("_fixed", {})):
            if value != fixed[key]:
                raise AttributeError(
                    f"{name} cannot become {value!r}, since the {kind.__name__} was built with "
                    f"{fixed[key]!r}; give it to the constructor of a new one"
                )
        # A subclass may have a use of its own for the name.
        elif kind.__module__.startswith("paddle_fast.") and (
            key in SEARCH_NAMES or (not name.startswith("_") and right_name(key, self._SETTINGS))
        ):
            raise AttributeError(unknown(kind.__name__, name, [*self._SETTINGS, *fixed]))
        else:
            super().__setattr__(name, value)
