"""Tells whether a PaddleNLP or PaddleFormers object computes what its settings and weights say."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from paddle import nn

from ..base._wrapping import defining_module

_LIBRARIES = ("paddlenlp", "paddleformers")
# PaddleX and our swap replace methods of Paddle's stacks with ones of the same arithmetic.
_TRUSTED = (*_LIBRARIES, "paddle", "paddlex", "paddle_fast")
_WITH_HEAD = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
# The library's generate calls these, and the op takes their place.
_STEPS = (
    "_generation",
    "_search",
    "sample",
    "get_logits_processor",
    "reorder_cache",
    "get_encoder",
)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def library_class(model: object) -> type | None:
    """Returns the library's class of a model that generates, which may be of a user's subclass."""
    classes = [kind for kind in type(model).__mro__ if _package(kind) in _LIBRARIES]
    is_model = any(kind.__name__ == "PretrainedModel" for kind in classes)  # and not a wrapper
    return next((kind for kind in classes if is_model and kind.__name__.endswith(_WITH_HEAD)), None)


def is_paddleformers(model: object) -> bool:
    return _package(library_class(model) or object) == "paddleformers"


def _is_trusted(method: object) -> bool:
    module = defining_module(method)
    if module == "decorator":  # Paddle 2's no_grad wraps a function with that package.
        return _is_trusted(getattr(method, "__wrapped__", None))
    return module.partition(".")[0] in _TRUSTED


def _replaced_methods(part: nn.Layer) -> Iterator[str]:
    """Names those that the part, or its subclass, has in place of the library's or Paddle's."""
    classes = type(part).__mro__
    shipped = next(kind for kind in classes if _package(kind) in _TRUSTED)
    for owner in (part, *classes[: classes.index(shipped)]):
        for name, own in vars(owner).items():
            usual = getattr(shipped, name, None) if callable(own) else None
            # PaddleNLP's prefix tuning puts the class's own method back on the instance.
            differs = callable(usual) and getattr(own, "__func__", own) is not usual
            if differs and name not in ("__init__", "generate"):
                yield name


def require_own_methods(model: nn.Layer) -> None:
    """Checks the model itself, and not its parts. That is quick enough for every call."""
    steps = [name for name in dir(type(model)) if name.endswith(_STEPS)]
    patched = (name for name in steps if not _is_trusted(getattr(type(model), name)))
    for name in (*_replaced_methods(model), *patched):
        raise TypeError(
            f"the {type(model).__name__} has a {name} of its own, which the op cannot run"
        )


def _changed_setting(part: Any, activations: list[object]) -> str | None:
    """These families all have Paddle's usual LayerNorm, and name their activation in the config."""
    if isinstance(part, nn.LayerNorm) and part._epsilon != 1e-5:
        return "epsilon"
    function = vars(part).get("activation")
    return "activation" if inspect.isroutine(function) and function not in activations else None


def require_as_shipped(model: Any) -> None:
    if library_class(model) is None:
        raise TypeError(
            f"the model is a {type(model).__name__}; it must be a folder, a name, or a PaddleNLP "
            "or PaddleFormers model with a head, such as a T5ForConditionalGeneration"
        )
    require_own_methods(model)
    names = (value for value in vars(model.config).values() if isinstance(value, str))
    activations = [getattr(nn.functional, name, None) for name in names]
    for path, part in model.named_sublayers(include_self=True):
        name = f"its part {path}" if path else f"the {type(model).__name__}"
        own = next(_replaced_methods(part), None) or _changed_setting(part, activations)
        if own or not _is_trusted(type(part).forward):
            raise TypeError(f"{name} has its own {own or 'forward'}, which the op cannot run")
        if part._forward_pre_hooks or part._forward_post_hooks:
            raise TypeError(f"{name} has a hook, which the op cannot run")
    if getattr(model, "use_SSTIA", False):
        raise TypeError("use_SSTIA runs the decoder twice, which the op does not")
