"""Converts between ragged rows of ids and rectangular arrays."""

import numpy as np


def padded(rows, fill=0, left=False, width=None):
    width = width or max(map(len, rows))
    gaps = [[fill] * (width - len(row)) for row in rows]
    return np.array([[*g, *row] if left else [*row, *g] for row, g in zip(rows, gaps, strict=True)])


def trimmed(ids, lengths):
    """Returns [row][hypothesis] lists from ids [B, K, T] and their lengths [B, K]."""
    rows = zip(np.array(ids).tolist(), np.array(lengths).tolist(), strict=True)
    return [[made[:length] for made, length in zip(*row, strict=True)] for row in rows]


def includes(ids, word):
    return any(ids[i : i + len(word)] == word for i in range(len(ids)))
