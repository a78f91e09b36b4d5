"""Reads a PaddleNLP or PaddleFormers model in memory as it would be read from its folder."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from ..base._config import Config
from ..base._lazy import LazyArrays
from ..base._tensors import has_values, to_array
from ..families._family import checkpoint
from ..families._registry import PADDLE_FAMILIES, Merge, check_config, describe
from ..formats._checkpoint import Checkpoint
from ..formats._weight_files import Stored

_LIBRARIES = ("paddlenlp", "paddleformers")
_WITH_HEAD = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def library_class(model: object) -> type | None:
    """Returns the library's class of a model that generates, which may be of a user's subclass."""
    classes = (kind for kind in type(model).__mro__ if _package(kind) in _LIBRARIES)
    return next((kind for kind in classes if kind.__name__.endswith(_WITH_HEAD)), None)


def is_paddleformers(model: object) -> bool:
    return _package(library_class(model) or object) == "paddleformers"


def _replaced_methods(part: nn.Layer, trusted: type) -> list[str]:
    """Names the methods of the `trusted` class that the part, or its subclass, has of its own."""
    subclasses = type(part).__mro__[: type(part).__mro__.index(trusted)]
    owners = [kind for kind in subclasses if _package(kind) != "paddle_fast"]
    names = {name for owner in owners for name, own in vars(owner).items() if callable(own)}
    names |= {"forward"} & vars(part).keys()
    return sorted(n for n in names if not n.startswith("__") and hasattr(trusted, n))


def require_as_shipped(model: nn.Layer) -> None:
    """Raises if the model may compute something other than its settings and weights say."""
    if library_class(model) is None:
        raise TypeError(
            f"the model is a {type(model).__name__}; it must be a folder, a name, or a PaddleNLP "
            "or PaddleFormers model with a head, such as a T5ForConditionalGeneration"
        )
    for path, part in model.named_sublayers(include_self=True):
        name = f"its part {path}" if path else f"the {type(model).__name__}"
        trusted = next(k for k in type(part).__mro__ if _package(k) in (*_LIBRARIES, "paddle"))
        if replaced := _replaced_methods(part, trusted):
            raise TypeError(f"{name} has a {replaced[0]} of its own, which the op cannot run")
        if part._forward_pre_hooks or part._forward_post_hooks:
            raise TypeError(f"{name} has a hook, which the op cannot run")
    if getattr(model, "use_SSTIA", False):
        raise TypeError("use_SSTIA runs the decoder twice, which the op does not")


def _settings(model: Any) -> tuple[Config, Config]:
    """Returns the model's settings, and those of its generation."""
    name = type(model).__name__
    config = Config.of(model.config.to_diff_dict(), f"{name}.config")
    if model.generation_config is None:
        return config, config
    return config, Config.of(model.generation_config.to_dict(), f"{name}.generation_config")


def parameters(model: nn.Layer) -> dict[str, Tensor]:
    state = dict(model.state_dict())
    for name, tensor in state.items():
        if not has_values(tensor):
            raise ValueError(f"the weight {name} has no values yet, as under paddle.LazyGuard")
    return state


def read_object(model: nn.Layer, merge: Merge | None = None) -> Checkpoint:
    require_as_shipped(model)
    config, settings = _settings(model)
    config.choice("model_type", PADDLE_FAMILIES)
    check_config(config)
    state = parameters(model)
    stored = Stored(LazyArrays(state, lambda name: to_array(state[name])), paddle_layout=True)
    stored = merge(config, stored) if merge else stored
    return checkpoint(describe(config, stored), stored.tensors, config, settings, None, True)
