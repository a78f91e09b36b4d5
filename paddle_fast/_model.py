"""`load`, and the model that it returns."""

from __future__ import annotations

import filecmp
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from . import _checks, _inputs, _options
from ._own_loop import OwnLoop
from ._tensors import find_place, place_of, to_tensor
from .models._checkpoint import Profile
from .models._description import serialise
from .models._exported import MANIFEST, Exported
from .models._locate import find_folder, read_checkpoint
from .models._packing import PRECISIONS, check_names, pack
from .models._tokenizers import Tokenizer
from .ops import _core, _library
from .ops._calls import Decoded, Tensor, fusion_decoding

# A generation returns to Python about this often, so that Ctrl-C is noticed.
_SLICE_MS = 250


@dataclass(frozen=True)
class Generation:
    """Each field is indexed [row][hypothesis], best hypothesis first."""

    sequences: list[list[list[int]]]
    """New token ids: no start token, the end token included."""

    scores: list[list[float]]
    """Beam search: the ranking score. Otherwise the summed log-probability."""

    texts: list[list[str]] | None
    """None if the model has no tokenizer."""


class Model:
    """A loaded checkpoint, made by `load`. Threads may share one."""

    def __init__(
        self,
        description: str,
        weights: list[Tensor],
        profile: Profile,
        tokenizer: Tokenizer | None,
        precision: str,
        threads: int | None,
    ) -> None:
        self._description = description
        self._weights = weights
        self._profile = profile
        self._tokenizer = tokenizer
        self._precision = precision
        self._threads = threads

    def generate(
        self,
        inputs: Any,
        attention_mask: Any = None,
        *,
        prefix_ids: Any = None,
        seed: Any = None,
        **options: Any,
    ) -> Generation:
        """Generates from strings, ragged lists of ids, or a tensor with its `attention_mask`.

        The options have Hugging Face's names and meanings; docs/generation.md lists them.
        """
        search = _options.resolve(self._profile, options)
        ids, mask = _inputs.read_sources(inputs, attention_mask, self._profile, self._tokenizer)
        batch = len(ids)
        arrays, fields = {"source": ids, "source_mask": mask}, dict(search.fields)
        if prefix_ids is not None:
            arrays["prefix"] = _inputs.read_prefixes(prefix_ids, batch, self._profile.vocabulary)
            fields["prefix_pad_id"] = -1
        arrays = {name: array.repeat(search.copies, axis=0) for name, array in arrays.items()}
        if search.sample:
            seed = paddle.randint(0, 2**31 - 1, [1]).item() if seed is None else seed
            arrays["seeds"] = _inputs.read_seeds(seed, batch, search.copies)
            fields["seed_per_row"] = hasattr(seed, "__len__")
        elif seed is not None:
            raise ValueError(f"seed={seed!r} would have no effect: it needs do_sample=True")
        return self._collect(
            self._decode(arrays, fields), batch, search.copies * fields["returned"]
        )

    def __call__(self, tokens: Any, mask: Any = None, input_pos: Any = None) -> Tensor:
        """A decoder-only model's float32 logits [batch, length, vocabulary]; see docs/loop.md."""
        return self._own_loop.forward(tokens, mask, input_pos)

    def setup_caches(
        self, batch_size: int, dtype: Any = None, max_seq_len: int | None = None
    ) -> None:
        """Makes later calls of the model keep their keys and values, in the slots `input_pos`."""
        self._own_loop.setup_caches(batch_size, dtype, max_seq_len)

    def reset_caches(self) -> None:
        """Empties the caches, for another prompt."""
        self._own_loop.reset_caches()

    @functools.cached_property
    def _own_loop(self) -> OwnLoop:
        return OwnLoop(self._description, self._weights, self._profile, self._threads)

    def _check(self, options: dict[str, Any]) -> None:
        """Raises what `generate` would for these options, by decoding a batch of no rows."""
        for name in {"seed", "prefix_ids"} & set(options):
            raise TypeError(f"{name} belongs to one call of generate, so it cannot be exported")
        sample = _options.resolve(self._profile, options).sample
        self.generate(np.zeros((0, 1), np.int64), seed=0 if sample else None, **options)

    def _decode(self, arrays: dict[str, np.ndarray], fields: dict[str, Any]) -> Decoded:
        place = place_of(self._weights[0])
        tensors = {name: to_tensor(array, place) for name, array in arrays.items()}
        fields = {**fields, "threads": self._threads, "slice_ms": _SLICE_MS}
        while True:
            decoded = fusion_decoding(self._description, self._weights, tensors, fields)
            if not decoded.running.numpy().any():
                return decoded
            tensors.setdefault("state", decoded.state)

    def _collect(self, decoded: Decoded, batch: int, per_row: int) -> Generation:
        ids = decoded.ids.numpy().reshape(batch, per_row, decoded.ids.shape[2])
        lengths = decoded.lengths.numpy().reshape(batch, per_row)
        sequences = [
            [ids[row, k, : lengths[row, k]].tolist() for k in range(per_row)]
            for row in range(batch)
        ]
        tokenizer = self._tokenizer
        texts = [list(map(tokenizer.decode, row)) for row in sequences] if tokenizer else None
        return Generation(sequences, decoded.scores.numpy().reshape(batch, per_row).tolist(), texts)


def load(
    name: str | os.PathLike[str],
    precision: str = "auto",
    device: str | None = None,
    threads: int | None = None,
) -> Model:
    """Loads a Hugging Face name or folder, a PaddleNLP folder, or an exported one.

    precision: how matrices are stored. "auto" takes, for each, the narrowest of float32, float16
        and bfloat16 that loses no bit; on a GPU, always 16 bits.
    device: "cpu", "gpu" or "gpu:N"; by default Paddle's current one.
    threads: CPU threads, at most one per core; by default the cores, up to 16.
    """
    _checks.choice("precision", precision, PRECISIONS)
    threads = None if threads is None else _checks.integer("threads", threads, 1)
    place = find_place(device)
    folder = find_folder(name)
    if (folder / MANIFEST).exists():
        return _load_exported(folder, precision, place, threads)
    checkpoint = read_checkpoint(folder)
    description, weights = serialise(checkpoint.records)
    needed = [name for weight in weights for name in weight.names]
    check_names(checkpoint.tensors, needed, checkpoint.spare)
    _library.register()
    on_gpu = not isinstance(place, paddle.CPUPlace)
    arrays = pack(
        weights, checkpoint.tensors, "16-bit" if precision == "auto" and on_gpu else precision
    )
    tensors = [to_tensor(array, place) for array in arrays]
    return Model(description, tensors, checkpoint.profile, checkpoint.tokenizer, precision, threads)


def _load_exported(folder: Path, precision: str, place: Any, threads: int | None) -> Model:
    exported = Exported(folder)
    if precision not in ("auto", exported.precision):
        raise ValueError(
            f"precision is {precision!r}, but {folder} was exported as {exported.precision!r}; "
            "leave it out, or export the model again"
        )
    # Another release's core might not understand this one's requests.
    core = folder / _core.LIBRARY.name
    same_release = core.is_file() and filecmp.cmp(core, _core.library_path(), shallow=False)
    _library.register(folder / _library.OP_LIBRARY if same_release else None)
    tensors = [to_tensor(array, place) for array in exported.weights()]
    return Model(
        exported.description,
        tensors,
        exported.profile,
        exported.tokenizer,
        exported.precision,
        threads,
    )
