"""Gives a whole model a training checkpoint, by any of the methods that PaddleNLP's scripts use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base import _checks
from ...base._devices import Place, find_place
from ...base._dtypes import DTYPES, from_paddle
from ...families import _transformer as t
from ...formats._pdparams import NAME_MAP, read_pdparams
from ...weights._packing import check_names

Path = str | os.PathLike[str]
StateDict = Mapping[str, Any]  # The values may be tensors, arrays or nested lists.


def _array(name: str, value: object, parameter: Tensor) -> np.ndarray:
    array = _checks.array(name, value)
    if not paddle.is_floating_point(parameter):  # A subclass may have a buffer of integers.
        return array
    array = from_paddle(array)
    if array.dtype not in (*DTYPES.values(), np.float64):
        raise ValueError(f"the checkpoint's {name} is {array.dtype}; it must be a float type")
    return array


def _is_complete(given: StateDict, parameters: Mapping[str, Tensor]) -> bool:
    """Tells a model's checkpoint, perhaps with too few layers, from a few tuned weights."""
    marks = (".layers.0.", "word_embedding.weight")
    return all(name in given for name in parameters if any(mark in name for mark in marks))


def _checked_arrays(
    given: StateDict, parameters: Mapping[str, Tensor], whole: bool
) -> dict[str, np.ndarray]:
    """Returns the checkpoint as arrays. If it is `whole`, it must have every parameter."""
    arrays = dict(given)
    whole = whole or _is_complete(arrays, parameters)
    for name in {t.SOURCE_POSITIONS, t.TARGET_POSITIONS} & set(parameters):
        if whole or name in arrays:
            stored = _array(name, arrays[name], parameters[name]) if name in arrays else None
            arrays[name] = t.fitted_positions(stored, *parameters[name].shape)
    check_names(arrays, parameters if whole else (), parameters)
    first: dict[int, str] = {}  # This maps a parameter's id to its first name.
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
    """A layer that sets every parameter that a checkpoint has or, if one does not fit, none."""

    _KEY_PREFIX = ""  # This class's state keys are TransformerModel's after this prefix.

    def _fill_scope(self, arrays: Mapping[str, np.ndarray], place: Place) -> None:
        """Writes the values into the global scope, under `paddle.enable_static`."""
        raise NotImplementedError

    def _set_checkpoint(
        self, given: StateDict, whole: bool, place: Place | None = None
    ) -> tuple[list[str], list[str]]:
        """Returns the keys that `given` lacks, and those that it has for parts of another model."""
        if not isinstance(given, Mapping):
            raise TypeError(f"the state dict is a {type(given).__name__}; it must be a dict")
        own, eager = self.state_dict(), paddle.in_dynamic_mode()
        trained = {name: name.removeprefix(self._KEY_PREFIX) for name in own}
        parameters = {trained[name]: parameter for name, parameter in own.items()}
        given = {trained.get(name, name): value for name, value in given.items()}
        given = {k: v for k, v in given.items() if k not in (NAME_MAP, *t.SCRIPT_POSITIONS)}
        parts = {name.partition(".")[0] for name in [*parameters, "linear"]}
        ours = {name: value for name, value in given.items() if name.partition(".")[0] in parts}
        wanted = given if whole or not ours else ours
        arrays = _checked_arrays(wanted, parameters, whole or not eager)
        unexpected = [name for name in given if name not in ours]
        if not eager:
            self._fill_scope(arrays, place or find_place(None))
            return [], unexpected
        for name, array in arrays.items():
            # Paddle cannot read NumPy's bfloat16.
            wide = array.astype(np.float32) if array.dtype == DTYPES["bfloat16"] else array
            values = paddle.to_tensor(wide, place=parameters[name].place)
            parameters[name].set_value(values.astype(parameters[name].dtype))
        return [name for name in own if trained[name] not in arrays], unexpected

    def _load(self, path: Path | None, state: StateDict | None, place: Place | None = None) -> None:
        if (path is None) == (state is None):
            raise ValueError("load takes the path of a .pdparams file or a state_dict: one of them")
        if state is None:
            if not isinstance(path, str | os.PathLike):
                raise TypeError(
                    f"the checkpoint's path is a {type(path).__name__}; it must name a .pdparams "
                    "file, and a dict is given as state_dict="
                )
            state = read_pdparams(path)
        self._set_checkpoint(state, whole=True, place=place)

    def set_state_dict(
        self, state_dict: StateDict, use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Unlike `load`, this also takes a few weights. Returns the missing and unexpected keys."""
        if not use_structured_name:
            return super().set_state_dict(dict(state_dict), use_structured_name)
        missing, unexpected = self._set_checkpoint(state_dict, whole=False)
        for names, fate in [(missing, "keep their values"), (unexpected, "belong to no part")]:
            if names:
                warnings.warn(f"{len(names)} weights, such as {names[0]}, {fate}", stacklevel=2)
        return missing, unexpected

    set_dict = load_dict = set_state_dict
