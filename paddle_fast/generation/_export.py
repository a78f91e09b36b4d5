"""`export`: a model and one search, as a folder that Paddle runs without this package."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import paddle
from paddle import Tensor
from paddle.static import InputSpec

from ..base import _digests, _replacing
from ..base._tensors import dtype_name, require_eager_mode
from ..base._tracing import untranslated
from ..engine import _library
from ..engine._calls import check_request, fusion_decoding
from ..engine._requests import GenerateRequest, Input, Seeds, Sources, TokenTable
from ..formats._exported import GRAPH, MANIFEST, WEIGHTS, Exported, write_manifest, written_files
from . import _options
from ._loaded import Loaded
from ._model import Model
from ._options import Keywords, Resolved


def _table(model: Loaded, options: Resolved) -> list[Tensor]:
    """The tensors that the graph stores after the weights."""
    return cast("list[Tensor]", list(model.token_table)) if any(options.search.stop_texts) else []


def _request(
    options: Resolved, sources: Sources, seed: Input | None, table: list[Tensor]
) -> GenerateRequest:
    # A graph stops a long prompt's row at the model's last position, and does not refuse it.
    search = replace(options.search, whole_limit=False)
    seeds = None if seed is None else Seeds(seed, per_row=False)
    return GenerateRequest(
        sources, search, seeds, token_table=TokenTable(*table) if table else None
    )


class _Graph(paddle.nn.Layer):
    def __init__(self, model: Loaded, options: Resolved) -> None:
        super().__init__()
        self._description, self._options = model.description, options
        self._start_id, self._weight_count = model.profile.start_id, len(model.weights)
        for number, weight in enumerate([*model.weights, *_table(model, options)]):
            # Paddle stores tensors in the order of their names, and `load` relies on that.
            shared = weight.detach()
            shared.name = f"weight_{number:06}"
            self.register_buffer(shared.name, shared)

    @untranslated
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, seed: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        copies, stored = self._options.copies, list(self._buffers.values())
        weights, table = stored[: self._weight_count], stored[self._weight_count :]
        if copies > 1:
            input_ids = paddle.repeat_interleave(input_ids, copies, 0)
            attention_mask = paddle.repeat_interleave(attention_mask, copies, 0)
        sources = Sources(input_ids, attention_mask, start_id=self._start_id)
        request = _request(self._options, sources, seed, table)
        ids, lengths, scores, *_ = fusion_decoding(self._description, weights, request)
        if copies > 1:
            ids = ids.reshape([-1, copies, paddle.shape(ids)[2]])
            lengths, scores = lengths.reshape([-1, copies]), scores.reshape([-1, copies])
        return ids, lengths, scores


def _checked(model: Loaded, keywords: Keywords) -> Resolved:
    require_eager_mode("a model can be exported", "call paddle.disable_static first")
    for name in (*_options.INPUTS, "inputs_embeds", "output_attentions"):
        if name in keywords:
            raise TypeError(f"{name} belongs to one call of generate, so it cannot be exported")
    options = _options.resolve(model.profile, keywords)
    if options.by_row:
        raise ValueError(
            f"{options.by_row[0]} differs by row, but an exported graph takes any batch"
        )
    # The core checks the graph's request now, so that no error waits until the graph is deployed.
    no_rows = Sources(np.zeros((0, 1), np.int64), start_id=model.profile.start_id)
    seed = np.zeros(1, np.int64) if options.search.method == "sampling" else None
    request = _request(options, no_rows, seed, _table(model, options))
    check_request(model.description, model.weights, request)
    return options


def _write(model: Loaded, options: Resolved, keywords: Keywords, folder: Path) -> None:
    specs = [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")]
    if options.search.method == "sampling":
        specs.append(InputSpec([1], "int64", "seed"))
    paddle.jit.save(_Graph(model, options), str(folder / GRAPH), specs)
    _library.write_library(folder)
    write_manifest(
        folder,
        _options.with_defaults(model.profile, keywords),
        paddle_build=_library.paddle_build(),
        precision=model.precision,
        tokenizer=model.tokenizer.save(folder) if model.tokenizer else None,
        description=model.description,
        weights=[[dtype_name(weight), *weight.shape] for weight in model.weights],
        token_table=[t.numpy().nbytes for t in _table(model, options)],
    )


def _verify(model: Loaded, options: Resolved, folder: Path) -> None:
    """Reads the graph and the weights back, since Paddle does not report a write that fails."""
    if (graph := folder / f"{GRAPH}.json").exists():
        json.loads(graph.read_bytes())
    else:
        paddle.base.core.ProgramDesc(graph.with_suffix(".pdmodel").read_bytes())
    tensors = [*model.weights, *_table(model, options)]
    for tensor, array in zip(tensors, Exported(folder).weights(with_table=True), strict=True):
        if hashlib.sha256(array.view(np.uint8).data).hexdigest() != _digests.of_tensor(tensor):
            raise ValueError(f"{WEIGHTS} differs from the model's weights")


def export(model: Model, folder: str | os.PathLike[str], **options: object) -> None:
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
    resolved = _checked(model._loaded, options)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    ours = [*written_files(folder), *_library.FILES] if (folder / MANIFEST).exists() else []
    if not ours and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; export to a new or empty folder")
    _replacing.remove_abandoned(folder)
    with _replacing.staging(folder) as staged:
        _write(model._loaded, resolved, options, staged)
        try:
            _verify(model._loaded, resolved, staged)
        except ValueError as error:
            raise OSError(
                f"the export was not written whole, so {folder} is left as it was; check the free "
                f"space and the limit on a file's size ({error})"
            ) from None
        _replacing.move_in(staged, folder, ours, MANIFEST)
