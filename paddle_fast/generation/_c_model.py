"""The file from which a C program reads an export's model. docs/formats.md defines its records.

It holds each kind of search as `generate` would resolve it, so C needs no rule about defaults.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from paddle import Tensor

from ..base._tensors import dtype_name
from ..engine._records import record
from ..formats._checkpoint import OPTIONS, Profile
from . import _options
from ._drafts import wants_copy
from ._loaded import Loaded
from ._padding import sure_pad

_LARGEST_SIZE = 1 << 28  # that the core takes


def _searches(profile: Profile) -> Iterator[str]:
    single = _options.with_one_hypothesis(profile, {}, "")
    beams = max(2, profile.defaults["num_beams"])
    kinds: dict[str, tuple[Profile, _options.Keywords]] = {
        "greedy": (single, {"do_sample": False}),
        "sampling": (single, {"do_sample": True}),
        "beams": (profile, {"do_sample": False, "num_beams": beams}),
    }
    sources = {
        "start_id": profile.start_id,
        "pad_id": profile.pad_id if profile.hides_pad else None,
    }
    for method, (settings, keywords) in kinds.items():
        with contextlib.suppress(TypeError, ValueError):  # The settings rule this kind out.
            fields = _options.resolve(settings, keywords).search.fields()
            yield record("search", {"method": method, **sources, **fields})


def text_for_c(model: Loaded, table: Sequence[Tensor]) -> str:
    """The profile of `model` has the export's options as its defaults."""
    profile = model.profile
    export = {
        "copy_decoder": wants_copy(model),
        "token_table": bool(table),
        "padding_id": sure_pad(profile, model.tokenizer),
    }
    defaults = {
        name: profile.defaults.get(name, OPTIONS[name])
        for name in ("do_sample", "num_beams", "num_return_sequences")
    }
    defaults["max_positions"] = profile.max_positions if profile.decoder_only else None
    if length := _options.long_default(profile):
        defaults["long_limit"] = min(length, _LARGEST_SIZE)
    tensors = (
        record("tensor", {"dtype": dtype_name(tensor), "shape": tensor.shape})
        for tensor in (*model.weights, *table)
    )
    lines = [record("export", export), record("defaults", defaults), *_searches(profile), *tensors]
    return "\n".join([*lines, model.description])
