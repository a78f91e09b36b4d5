"""Exports a model and one search, or a layer, as a folder that Paddle runs without this package."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.static import InputSpec

from ..base import _checks, _digests, _replacing
from ..base._tensors import dtype_name
from ..base._tracing import untranslated
from ..engine import _library
from ..formats import _exported, _pdiparams
from ..formats._exported import C_MODEL, GRAPH, MANIFEST, WEIGHTS, Exported
from . import _graph, _languages, _options
from ._c_model import text_for_c
from ._loaded import Loaded
from ._options import Keywords, Resolved


class _Search(nn.Layer):
    def __init__(self, model: Loaded, options: Resolved) -> None:
        super().__init__()
        self._model, self._options = model, options
        for number, weight in enumerate([*model.weights, *_graph.token_table(model, options)]):
            # Paddle stores tensors in the order of their names, and `load` relies on that.
            shared = weight.detach()
            shared.name = f"weight_{number:06}"
            self.register_buffer(shared.name, shared)

    def _search(self, seed: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stored, count = list(self._buffers.values()), len(self._model.weights)
        model = replace(self._model, weights=stored[:count])
        return _graph.search(model, self._options, inputs, seed, table=stored[count:])

    @untranslated
    def forward(
        self, source: Tensor, kept: Tensor, seed: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._search(seed, source, kept)


class _SearchWithLayout(_Search):
    @untranslated
    def forward(  # type: ignore[override]
        self,
        ids: Tensor,
        mask: Tensor,
        types: Tensor,
        positions: Tensor,
        bidirectional_lengths: Tensor,
        seed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._search(seed, ids, mask, types, positions, bidirectional_lengths)


def _input_spec(model: Loaded, options: Resolved, layout_inputs: bool) -> list[InputSpec]:
    specs = [InputSpec([None, None], "int64", name) for name in ("input_ids", "attention_mask")]
    if layout_inputs:
        specs += [
            InputSpec([None, None], "int64", name) for name in ("token_type_ids", "position_ids")
        ]
        specs.append(InputSpec([None], "int64", "bidirectional_lengths"))
    if width := model.facts.memory_width:
        memory = InputSpec([None, None, width], "float32", "memory")
        specs = [memory, InputSpec([None], "int64", "memory_lengths")]
    if options.search.method == "sampling":
        specs.append(InputSpec([1], "int64", "seed"))
    return specs


def _replace_folder(
    given: str | os.PathLike[str],
    write: Callable[[Path], dict[str, object]],
    verify_weights: Callable[[Path], None],
) -> None:
    """`write` saves the graph and its weights in a folder, and returns the manifest's entries.

    The files are read back, since Paddle does not report a write that fails.
    """
    folder = Path(given).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    written = _exported.written_files(folder)
    ours = [*written, *_library.FILES] if written else []
    if not ours and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; export to a new or empty folder")
    _replacing.remove_abandoned(folder)
    with _replacing.staging(folder) as staged:
        entries = write(staged)
        _library.write_library(staged)
        _exported.write_manifest(staged, paddle_build=_library.paddle_build(), **entries)
        try:
            if (graph := staged / f"{GRAPH}.json").exists():
                json.loads(graph.read_bytes())
            else:
                paddle.base.core.ProgramDesc(graph.with_suffix(".pdmodel").read_bytes())
            verify_weights(staged)
        except ValueError as error:
            raise OSError(
                f"the export was not written whole, so {folder} is left as it was; check the free "
                f"space and the limit on a file's size ({error})"
            ) from None
        _replacing.move_in(staged, folder, ours, MANIFEST)


def export_model(model: Loaded, folder: str | os.PathLike[str], keywords: Keywords) -> None:
    if model.profile.split:
        raise ValueError(
            "a model that is split across ranks cannot be exported; load it in one process for that"
        )
    keywords = dict(keywords)
    layout_inputs = _checks.flag("layout_inputs", keywords.pop("layout_inputs", False))
    if layout_inputs and not model.facts.bidirectional_prompts:
        raise ValueError("layout_inputs=True would have no effect: this model has no token types")
    model, keywords = _languages.fix(model, keywords)
    options = _options.require_fixed(model.profile, keywords, "be exported")
    _graph.check(model, options)
    table = _graph.token_table(model, options)

    def write(staged: Path) -> dict[str, object]:
        search = (_SearchWithLayout if layout_inputs else _Search)(model, options)
        paddle.jit.save(search, str(staged / GRAPH), _input_spec(model, options, layout_inputs))
        profile = _options.with_defaults(model.profile, keywords)
        if not model.facts.memory_width:
            (staged / C_MODEL).write_text(text_for_c(replace(model, profile=profile), table))
        return {
            "profile": asdict(profile),
            "precision": model.precision,
            "tokenizer": model.tokenizer.save(staged) if model.tokenizer else None,
            "description": model.description,
            "weights": [[dtype_name(weight), *weight.shape] for weight in model.weights],
            "token_table": [tensor.numpy().nbytes for tensor in table],
        }

    def verify_weights(staged: Path) -> None:
        stored = Exported(staged).weights(with_table=True)
        for tensor, array in zip([*model.weights, *table], stored, strict=True):
            if hashlib.sha256(array.view(np.uint8).data).hexdigest() != _digests.of_tensor(tensor):
                raise ValueError(f"{WEIGHTS} differs from the model's weights")

    _replace_folder(folder, write, verify_weights)


def export_layer(
    layer: nn.Layer, folder: str | os.PathLike[str], input_spec: Sequence[object] | None
) -> None:
    """The folder holds Paddle's ops beside ours, so only Paddle runs it, and `load` does not."""

    def write(staged: Path) -> dict[str, object]:
        modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
        try:
            layer.eval()
            paddle.jit.save(layer, str(staged / GRAPH), input_spec)
        finally:
            for part, training in modes:
                part.training = training
        return {"layer": type(layer).__name__}

    def verify_weights(staged: Path) -> None:
        # Paddle's loader notices a missing tensor, but not one that is cut short.
        _pdiparams.require_whole(staged / WEIGHTS)
        try:
            paddle.jit.load(str(staged / GRAPH))
        except RuntimeError as error:
            raise ValueError(f"Paddle cannot load it: {error}") from None

    _replace_folder(folder, write, verify_weights)
