"""Tells whether a layer computes what Paddle's own class does, and copies it so that it does."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from ..base._wrapping import defining_module

# A call goes through these methods of Paddle's classes, so none of them may be patched.
_ARITHMETIC = ("__call__", "forward", "_prepare_qkv", "compute_kv")

_PADDLENLP_COPIES = (
    "paddlenlp.transformers.",
    "paddleformers.transformers.model_outputs",
    "paddlex.inference.models.common.transformers.transformers.model_outputs",
)


class HookError(ValueError):
    """A part has a hook, which the op would not run."""


def _hooks(layer: nn.Layer) -> list[object]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]


def _is_summary_hook(hook: object) -> bool:
    """The hooks of paddle.summary and paddle.flops only count, and change no result."""
    return str(getattr(hook, "__module__", "")).startswith("paddle.hapi.")


def has_summary_hooks(root: nn.Layer) -> bool:
    return any(_is_summary_hook(hook) for part in root.sublayers() for hook in _hooks(part))


def refuse_hooks(name: str, layer: nn.Layer) -> None:
    if not all(map(_is_summary_hook, _hooks(layer))):
        raise HookError(f"{name} has a forward hook, which the fused op would not run")


def is_from_paddlenlp(method: object) -> bool:
    """Importing PaddleNLP replaces methods of Paddle's stacks with ones of the same arithmetic.

    PaddleFormers and PaddleX each carry a copy of that code.
    """
    return defining_module(method).startswith(_PADDLENLP_COPIES)


def has_active_dropout(root: nn.Layer) -> bool:
    return any(
        (isinstance(part, nn.Dropout) and part.p)
        or (isinstance(part, nn.MultiHeadAttention) and part.dropout)
        for part in root.sublayers()
        if part.training
    )


def plain_class(layer: nn.Layer) -> type:
    """Returns the class that a layer had before it was accelerated."""
    return getattr(layer, "_plain_class", type(layer))


def plain_copy(
    layer: nn.Layer, replace: Callable[[Tensor], Tensor] = lambda same: same
) -> nn.Layer:
    """Returns a copy of `layer` with Paddle's class, in eval mode and without hooks.

    Each parameter is passed through `replace`. Later changes to `layer`'s parts miss the copy.
    """
    copy: nn.Layer = object.__new__(plain_class(layer))
    own = copy.__dict__
    own.update(vars(layer), training=False, _forward_pre_hooks={}, _forward_post_hooks={})
    for name in ("forward", "_weights", "_use_cache"):
        own.pop(name, None)
    for table, made in [
        ("_parameters", replace),
        ("_sub_layers", lambda x: plain_copy(x, replace)),
    ]:
        own[table] = type(own[table])(
            (key, None if value is None else made(value)) for key, value in own[table].items()
        )
    return copy


def _public_name(kind: type) -> str:
    return f"paddle.nn.{kind.__name__}" if hasattr(nn, kind.__name__) else kind.__name__


def method_of(layer: nn.Layer, name: str) -> Any:
    """Returns the function behind a layer's method, be it the class's or put on the instance."""
    # to_static puts a translation of `forward` on the instance, and keeps the source aside.
    own = layer._original_funcs.get(name, vars(layer).get(name))
    if own is None:
        return getattr(type(layer), name)
    return own.__func__ if getattr(own, "__self__", None) is layer else own


def require_plain(
    name: str, layer: nn.Layer, kind: type, hooks_run: bool = False, probed: bool = False
) -> None:
    """Raises unless `layer` computes what `kind` does. A subclass may override the constructor.

    It may also override `forward`, if the caller has that `probed` on some inputs.
    """
    if not isinstance(layer, kind):
        raise TypeError(f"{name} is a {type(layer).__name__}; it must be a {_public_name(kind)}")
    found = plain_class(layer)
    for method, original in [*vars(kind).items(), ("__call__", kind.__call__)]:
        known = defining_module(original).startswith(("paddle.", "paddle_fast."))
        if method in _ARITHMETIC and not (known or is_from_paddlenlp(original)):
            raise TypeError(f"{name} is a {kind.__name__}, whose {method} has been replaced")
        if not inspect.isfunction(original) or method in ("__init__", "__setattr__", "extra_repr"):
            continue
        if probed and method == "forward":
            continue
        on_instance = method_of(layer, method) is not getattr(type(layer), method)
        if on_instance or getattr(found, method) is not original:
            raise TypeError(
                f"{name} is a {found.__name__} with its own {method}; paddle_fast reproduces only "
                f"the arithmetic of {_public_name(kind)}"
            )
    if not hooks_run:
        refuse_hooks(name, layer)
    for key in ("weight", "bias"):
        if getattr(layer, key, None) is not None and layer._parameters.get(key) is None:
            raise TypeError(f"{name}.{key} is not a parameter, so the fused op cannot follow it")
    for key, parameter in layer._parameters.items():
        if parameter is not None and parameter.dtype == paddle.float64:
            raise ValueError(f"{name}.{key} is float64; it must be float32, float16 or bfloat16")
