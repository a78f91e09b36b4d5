"""Turns a checkpoint into a description and packed weights on a device."""

from __future__ import annotations

import ctypes
from dataclasses import replace

from ..base._devices import Place, is_cpu
from ..base._tensors import to_tensor
from ..engine import _library, _ranks
from ..engine._description import serialise
from ..engine._split import Split
from ..formats._checkpoint import Checkpoint
from ..weights._derived import stored_names
from ..weights._formats import format_rule
from ..weights._packing import check_names, pack
from ..weights._sharding import SlicedArrays, share
from ._loaded import Loaded


def prepare(
    checkpoint: Checkpoint,
    precision: str,
    place: Place,
    threads: int | None,
    split: Split,
    cache_precision: str | None = None,
) -> Loaded:
    """`precision` may also be "lossless", which is what "auto" means on the CPU."""
    rule = format_rule(precision)
    description, weights = serialise(checkpoint.records, format_rule=rule)
    needed = [part for weight in weights for name in weight.names for part in stored_names(name)]
    check_names(checkpoint.tensors, needed, checkpoint.spare)
    _library.load_ops()
    if split.world > 1:
        precisions = {"precision": precision, "cache_precision": cache_precision or "float32"}
        split = _ranks.connect(split, place, **precisions, model=description)
        description, weights = serialise(share(checkpoint.records, split), format_rule=rule)
    stored = {"auto": "auto" if is_cpu(place) else "16-bit", "lossless": "auto"}.get(
        precision, precision
    )
    arrays = pack(weights, SlicedArrays(checkpoint.tensors), stored)
    tensors = [to_tensor(array, place) for array in arrays]
    # Reading a tokenizer and packing leave megabytes of free pages, which malloc would keep.
    ctypes.CDLL(None).malloc_trim(0)
    profile = replace(checkpoint.profile, split=split.world > 1)
    loaded = Loaded(description, tensors, profile, checkpoint.tokenizer, precision, threads)
    return loaded.caching_in(cache_precision)
