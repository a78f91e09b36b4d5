"""`export`, which takes a loaded model, a FasterGenerator, or a user's model around our layers."""

from __future__ import annotations

import os
from typing import Any

from paddle import nn

from ..base._tensors import require_eager_mode
from ..generation._export import export_layer, export_model
from ..generation._model import Model
from ._faster_generator import FasterGenerator
from ._fused_layer import FusedLayer


def export(
    model: Model | nn.Layer,
    folder: str | os.PathLike[str],
    *,
    input_spec: Any = None,
    **options: object,
) -> None:
    """Writes the graph, the weights, any tokenizer, the op library and a manifest.

    `options` are those of `generate`, for a loaded model or a FasterGenerator. The graph is fixed
    to them, and `load` takes them as defaults. Any other layer is traced with `input_spec`, as by
    `paddle.jit.save`. `folder` must be new, empty, or an earlier export, whose files are replaced
    once the new ones have been read back.
    """
    require_eager_mode("a model can be exported", "call paddle.disable_static first")
    kind = type(model).__name__
    # A subclass with its own forward is a model of the user's, whose graph must be that forward.
    is_search = (
        isinstance(model, FasterGenerator) and type(model).forward is FasterGenerator.forward
    )
    if isinstance(model, Model) or (is_search and input_spec is None):
        if input_spec is not None:
            raise ValueError("input_spec would have no effect: a loaded model's inputs are fixed")
        loaded = model._loaded if isinstance(model, Model) else model._loaded()
        return export_model(loaded, folder, options)
    parts = model.sublayers(include_self=True) if isinstance(model, nn.Layer) else []
    if not any(isinstance(part, FusedLayer) for part in parts):
        raise TypeError(
            f"the model is a {kind}; export takes what paddle_fast.load returns, or a layer that "
            "is or holds one of paddle_fast's"
        )
    if options:
        raise TypeError(
            f"{next(iter(options))} would have no effect: the graph of a {kind} is its forward; "
            "give the option to the layer that searches"
        )
    return export_layer(model, folder, input_spec)
