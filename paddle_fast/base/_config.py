"""A settings file whose errors name the file, the key and the rule."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import yaml

from . import _checks

_T = TypeVar("_T")
_REQUIRED = object()


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        try:
            self.values: dict[str, Any] = parse(read_text(path))
        except (json.JSONDecodeError, yaml.YAMLError) as error:
            raise ValueError(f"{path} cannot be parsed: {error}") from None
        if not isinstance(self.values, dict):
            raise ValueError(f"{path} must hold a mapping from settings to values")

    @classmethod
    def of(cls, values: dict[str, Any], source: str | Path) -> Config:
        """Wraps settings as if they had been read from `source`, which errors name."""
        config = cls.__new__(cls)
        config.path, config.values = Path(source), values
        return config

    def get(self, key: str, default: object = _REQUIRED) -> Any:
        """Returns a setting, or else the default. A null in the file counts as absent."""
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise ValueError(f"{self.path} lacks the setting {key!r}")
        return default if value is None else value

    def assume(self, **defaults: object) -> None:
        """Gives defaults to the keys that the file leaves out. A null in the file stays null."""
        self.values = defaults | self.values

    def alias(self, **keys: str) -> None:
        """Takes other="key" pairs. As in transformers, a value under `other` replaces the key's."""
        given = {key: self.get(other, None) for other, key in keys.items()}
        self.values |= {key: value for key, value in given.items() if value is not None}

    def section(self, key: str) -> Config:
        """Returns the settings nested under `key`, which are empty if it is absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise ValueError(f"{self.name(key)} is {values!r}; it must be a mapping")
        nested = copy.copy(self)
        nested.values = dict(values)
        return nested

    def name(self, key: str) -> str:
        """Returns what an error calls the setting."""
        return f"{key} in {self.path}"

    def size(self, key: str, default: object = _REQUIRED) -> int:
        return _checks.integer(self.name(key), self.get(key, default), 1)

    def token(self, key: str, vocabulary: int, default: object = _REQUIRED) -> int:
        return _checks.integer(self.name(key), self.get(key, default), 0, vocabulary - 1)

    def real(self, key: str, default: object = _REQUIRED) -> float:
        return _checks.real(self.name(key), self.get(key, default))

    def positive(self, key: str, default: object = _REQUIRED) -> float:
        return _checks.positive(self.name(key), self.get(key, default))

    def divisor(self, key: str, whole_key: str, whole: int, default: object = _REQUIRED) -> int:
        return _checks.divisor(self.name(key), self.size(key, default), whole_key, whole)

    def flag(self, key: str, default: object = _REQUIRED) -> bool:
        return _checks.flag(self.name(key), self.get(key, default))

    def choice(self, key: str, choices: Collection[_T], default: object = _REQUIRED) -> _T:
        return _checks.choice(self.name(key), self.get(key, default), choices)
