"""`export`: a model and one search, as a folder that Paddle runs without this package."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from ..base import _digests, _replacing
from ..base._tensors import dtype_name
from ..base._tracing import untranslated
from ..engine import _library
from ..engine._calls import Tensor, fusion_decoding
from ..formats._exported import GRAPH, MANIFEST, WEIGHTS, Exported, write_manifest, written_files
from . import _options
from ._loaded import Loaded
from ._model import Model


def _table(model: Loaded, search: _options.Search) -> dict[str, Tensor]:
    return model.token_table if search.reads_text else {}


class _Graph(paddle.nn.Layer):
    def __init__(self, model: Loaded, search: _options.Search) -> None:
        super().__init__()
        self._description, self._search = model.description, search
        self._table = list(_table(model, search))
        for number, weight in enumerate([*model.weights, *_table(model, search).values()]):
            # Paddle stores tensors in the order of their names, and `load` relies on that.
            shared = weight.detach()
            shared.name = f"weight_{number:06}"
            self.register_buffer(shared.name, shared)

    @untranslated
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, seed: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        copies = self._search.copies
        inputs = {"source": input_ids, "source_mask": attention_mask}
        if copies > 1:
            inputs = {name: paddle.repeat_interleave(t, copies, 0) for name, t in inputs.items()}
        weights = list(self._buffers.values())
        for name in reversed(self._table):
            inputs[name] = weights.pop()
        ids, lengths, scores, *_ = fusion_decoding(
            self._description, weights, {**inputs, "seeds": seed}, self._search.fields
        )
        if copies > 1:
            ids = ids.reshape([-1, copies, paddle.shape(ids)[2]])
            lengths, scores = lengths.reshape([-1, copies]), scores.reshape([-1, copies])
        return ids, lengths, scores


def _checked(model: Model, options: dict[str, Any]) -> _options.Search:
    for name in (*_options.INPUTS, "inputs_embeds", "output_attentions"):
        if name in options:
            raise TypeError(f"{name} belongs to one call of generate, so it cannot be exported")
    search = _options.resolve(model._loaded.profile, options)
    if search.varying:
        raise ValueError(
            f"{search.varying[0]} differs by row, but an exported graph takes any batch"
        )
    # The core has rules of its own, which would otherwise speak only once the graph is deployed.
    model.generate(np.zeros((0, 1), np.int64), seed=0 if search.sample else None, **options)
    return search


def _write(model: Loaded, search: _options.Search, options: dict[str, Any], folder: Path) -> None:
    specs = [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")]
    if search.sample:
        specs.append(InputSpec([1], "int64", "seed"))
    paddle.jit.save(_Graph(model, search), str(folder / GRAPH), specs)
    _library.write_library(folder)
    write_manifest(
        folder,
        _options.with_defaults(model.profile, options),
        paddle_build=_library.paddle_build(),
        precision=model.precision,
        tokenizer=model.tokenizer.save(folder) if model.tokenizer else None,
        description=model.description,
        weights=[[dtype_name(weight), *weight.shape] for weight in model.weights],
        token_table=[t.numpy().nbytes for t in _table(model, search).values()],
    )


def _verify(model: Loaded, search: _options.Search, folder: Path) -> None:
    """Reads all back, since Paddle says nothing when a write of its own fails."""
    if (graph := folder / f"{GRAPH}.json").exists():
        json.loads(graph.read_bytes())
    else:
        paddle.base.core.ProgramDesc(graph.with_suffix(".pdmodel").read_bytes())
    tensors = [*model.weights, *_table(model, search).values()]
    for tensor, array in zip(tensors, Exported(folder).weights(with_table=True), strict=True):
        if hashlib.sha256(array.view(np.uint8).data).hexdigest() != _digests.of_tensor(tensor):
            raise ValueError(f"{WEIGHTS} differs from the model's weights")


def export(model: Model, folder: str | os.PathLike[str], **options: Any) -> None:
    """Writes the graph, the weights, the tokenizer, the op library and a manifest.

    `options` are those of `generate`. The graph is fixed to them, and `load` takes them as
    defaults. `folder` must be new, empty, or an earlier export, whose files are replaced once the
    new ones have been read back.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"the model is a {type(model).__name__}; export takes what paddle_fast.load returns. "
            "Save a layer with paddle.jit.save"
        )
    if model._loaded.profile.split:
        raise ValueError(
            "a model that is split across ranks cannot be exported; load it in one process for that"
        )
    search = _checked(model, options)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    ours = [*written_files(folder), *_library.FILES] if (folder / MANIFEST).exists() else []
    if not ours and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; export to a new or empty folder")
    _replacing.remove_abandoned(folder)
    with _replacing.staging(folder) as staged:
        _write(model._loaded, search, options, staged)
        try:
            _verify(model._loaded, search, staged)
        except ValueError as error:
            raise OSError(
                f"the export was not written whole, so {folder} is left as it was; check the free "
                f"space and the limit on a file's size ({error})"
            ) from None
        _replacing.move_in(staged, folder, ours, MANIFEST)
