"""Rounds or quantises weights into a panel, in the layouts of docs/weights.md.

Each `write_` function puts `values` [inputs, columns] into those `columns` of the panel, and raises
FloatingPointError if one is too large. A weight that is not finite makes its group's scale so.
"""

from __future__ import annotations

import functools

import numpy as np

from ..base._dtypes import DTYPES

PANEL = 64  # A packed matrix is cut into panels of this many output columns.
GROUP = 64  # In a quantised matrix, this many inputs of a column share one scale.

# The values of the 4-bit codes: `kLevels` in core/kernels/matrix.h.
_LEVELS = np.array([-55, -41, -31, -23, -16, -10, -5, 0, 5, 10, 16, 22, 30, 39, 52, 72])
# A group's largest weight is scaled to one of these, each near an end of the levels.
_TARGETS = np.outer(_LEVELS[[0, -1]], np.linspace(0.88, 1.18, 16)).ravel().astype(np.float32)
_BINS = 128  # Scales are compared on a histogram of a group's weights over its largest.
_REACH = 128  # No scaled weight is as large.
_TINY = 1e-30  # Stands for the largest weight of a group of zeros.


def write_floats(panel: np.ndarray, columns: slice, values: np.ndarray) -> None:
    with np.errstate(over="raise"):
        panel[:, columns] = values.astype(panel.dtype)


def _grouped(values: np.ndarray) -> np.ndarray:
    """Returns float32 [columns, groups, GROUP], padded with zeros."""
    inputs, width = values.shape
    groups = np.zeros((width, -(-inputs // GROUP), GROUP), np.float32)
    with np.errstate(over="raise"):
        groups.reshape(width, -1)[:, :inputs] = values.T
    return groups


def _write_blocks(panel: np.ndarray, columns: slice, runs: np.ndarray, scales: np.ndarray) -> None:
    """`runs` is [columns, groups, n]; each element is a column's neighbouring bytes of a block."""
    values = panel[:, : -2 * PANEL].view(runs.dtype).reshape(len(panel), -1, PANEL)
    values[:, :, columns] = runs.transpose(1, 2, 0)
    panel[:, -2 * PANEL :].view(scales.dtype)[:, columns] = scales.T


def write_int8(panel: np.ndarray, columns: slice, values: np.ndarray) -> None:
    groups = _grouped(values)
    with np.errstate(invalid="ignore"):
        # Rounded to bfloat16, a scale is at most 1/256 smaller, so no value passes 127.5.
        largest = np.maximum(np.abs(groups).max(axis=2), _TINY)
        scales = (largest / 127).astype(DTYPES["bfloat16"])
        groups /= scales.astype(np.float32)[:, :, None]
        pairs = np.rint(groups, out=groups).astype(np.int8).view(np.uint16)
    _write_blocks(panel, columns, pairs, scales)


@functools.cache
def _squared_errors() -> np.ndarray:
    """Returns [bins, targets]: the error of a weight in that bin, in integers.

    A group's sum stays below 2^24, so it is exact in any order, and every machine chooses alike.
    """
    centres = np.linspace(-1, 1, _BINS)[:, None, None]
    errors = np.square(centres - _LEVELS / _TARGETS[:, None]).min(axis=2)
    return np.rint(errors * (2**24 // GROUP - 1) / errors.max()).astype(np.float32)


@functools.cache
def _nearest_codes() -> np.ndarray:
    """Element i is for the values from i / 2 - _REACH on: midpoints of levels are halves."""
    centres = np.arange(-_REACH, _REACH, 0.5) + 0.25
    return np.abs(centres[:, None] - _LEVELS).argmin(axis=1).astype(np.uint8)


def _best_targets(relative: np.ndarray, width: int) -> np.ndarray:
    """`relative` is [groups, GROUP], from -1 to 1. A product tries every target on each group."""
    bins = (relative * ((_BINS - 1) / 2) + _BINS / 2).astype(np.intp)
    bins += np.arange(len(bins))[:, None] * _BINS
    counts = np.bincount(bins.ravel(), minlength=len(bins) * _BINS).astype(np.float32)
    # OpenBLAS does products this small on one thread. On busy cores its pool is ten times slower.
    return _TARGETS[(counts.reshape(-1, width, _BINS) @ _squared_errors()).argmin(axis=2).ravel()]


def write_int4(panel: np.ndarray, columns: slice, values: np.ndarray) -> None:
    groups = _grouped(values).reshape(-1, GROUP)
    largest = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
    finite = np.isfinite(largest)
    groups[~finite] = 0
    largest = np.where(finite & (np.abs(largest) > _TINY), largest, np.float32(_TINY))
    shape = values.shape[1], len(panel)
    targets = _best_targets(groups / largest[:, None], shape[0])
    scales = (largest / targets).astype(DTYPES["bfloat16"])
    groups *= 2 / scales.astype(np.float32)[:, None]
    groups += 2 * _REACH
    quads = _nearest_codes().take(groups.astype(np.intp)).view(np.uint32)
    scales[~finite] = np.nan
    runs = quads[:, ::2] | quads[:, 1::2] << 4
    _write_blocks(panel, columns, runs.reshape(*shape, -1), scales.reshape(shape))
