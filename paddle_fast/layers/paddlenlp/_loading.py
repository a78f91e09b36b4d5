"""Gives a whole model a training checkpoint, by any of the methods that PaddleNLP's scripts use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ...base import _checks
from ...base._devices import find_place
from ...base._dtypes import DTYPES, from_paddle
from ...engine._calls import Tensor
from ...families import _transformer as t
from ...formats._pdparams import NAME_MAP, read_pdparams
from ...weights._packing import check_names

Path = str | os.PathLike[str]


def _array(name: str, value: Any, parameter: Tensor) -> np.ndarray:
    array = _checks.array(name, value)
    if not paddle.is_floating_point(parameter):  # A subclass's buffer.
        return array
    array = from_paddle(array)
    if array.dtype not in (*DTYPES.values(), np.float64):
        raise ValueError(f"the checkpoint's {name} is {array.dtype}; it must be a float type")
    return array


def _is_whole(given: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> bool:
    """Whether it is a model's checkpoint, perhaps of a smaller one, and not a few tuned weights."""
    marks = (".layers.0.", "word_embedding.weight")
    return all(name in given for name in parameters if any(mark in name for mark in marks))


def _fitted(
    given: Mapping[str, Any], parameters: Mapping[str, Tensor], whole: bool
) -> dict[str, np.ndarray]:
    arrays = dict(given)
    whole = whole or _is_whole(arrays, parameters)
    for name in {t.SOURCE_POSITIONS, t.TARGET_POSITIONS} & set(parameters):
        if whole or name in arrays:
            stored = _array(name, arrays[name], parameters[name]) if name in arrays else None
            arrays[name] = t.fitted_positions(stored, *parameters[name].shape)
    check_names(arrays, parameters if whole else (), parameters)
    first: dict[int, str] = {}  # the first name of each parameter
    for name in arrays:
        array = arrays[name] = _array(name, arrays[name], parameters[name])
        if list(array.shape) != list(parameters[name].shape):
            raise ValueError(
                f"the checkpoint's {name} has the shape {list(array.shape)}; the model's has "
                f"{list(parameters[name].shape)}"
            )
        other = first.setdefault(id(parameters[name]), name)
        shared = other != name and not name.endswith("pos_encoder.weight")
        if shared and not np.array_equal(array, arrays[other], equal_nan=True):
            raise ValueError(
                f"the checkpoint's {other} and {name} differ, but the model shares them, as with "
                "weight_sharing"
            )
    return arrays


class TakesCheckpoints(nn.Layer):
    """It sets every parameter that the checkpoint has or, if that does not fit, none."""

    _PREFIX = ""  # of this class's state keys, before TransformerModel's

    def _fill(self, arrays: Mapping[str, np.ndarray], place: Any) -> None:
        """Under `paddle.enable_static`: writes the values into the global scope."""
        raise NotImplementedError

    def _take(
        self, given: Mapping[str, Any], whole: bool, place: Any = None
    ) -> tuple[list[str], list[str]]:
        """Returns the keys that `given` lacks, and those that it has for parts of another model."""
        if not isinstance(given, Mapping):
            raise TypeError(f"the state dict is a {type(given).__name__}; it must be a dict")
        own, eager = self.state_dict(), paddle.in_dynamic_mode()
        trained = {name: name.removeprefix(self._PREFIX) for name in own}
        parameters = {trained[name]: parameter for name, parameter in own.items()}
        given = {trained.get(name, name): value for name, value in given.items()}
        given = {k: v for k, v in given.items() if k not in (NAME_MAP, *t.SCRIPT_POSITIONS)}
        parts = {name.partition(".")[0] for name in [*parameters, "linear"]}
        ours = {name: value for name, value in given.items() if name.partition(".")[0] in parts}
        arrays = _fitted(given if whole or not ours else ours, parameters, whole or not eager)
        stray = [name for name in given if name not in ours]
        if not eager:
            self._fill(arrays, place or find_place(None))
            return [], stray
        for name, array in arrays.items():
            # NumPy's bfloat16 is not Paddle's.
            wide = array.astype(np.float32) if array.dtype == DTYPES["bfloat16"] else array
            values = paddle.to_tensor(wide, place=parameters[name].place)
            parameters[name].set_value(values.astype(parameters[name].dtype))
        return [name for name in own if trained[name] not in arrays], stray

    def _load(self, path: Path | None, state: Mapping[str, Any] | None, place: Any = None) -> None:
        if (path is None) == (state is None):
            raise ValueError("load takes the path of a .pdparams file or a state_dict: one of them")
        if state is None:
            if not isinstance(path, str | os.PathLike):
                raise TypeError(
                    f"the checkpoint's path is a {type(path).__name__}; it must name a .pdparams "
                    "file, and a dict is given as state_dict="
                )
            state = read_pdparams(path)
        self._take(state, whole=True, place=place)

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """As `load`, but it also takes a few weights alone. Returns the missing and stray keys."""
        if not use_structured_name:
            return super().set_state_dict(dict(state_dict), use_structured_name)
        missing, stray = self._take(state_dict, whole=False)
        for names, fate in [(missing, "keep their values"), (stray, "belong to no part")]:
            if names:
                warnings.warn(f"{len(names)} weights, such as {names[0]}, {fate}", stacklevel=2)
        return missing, stray

    set_dict = load_dict = set_state_dict
