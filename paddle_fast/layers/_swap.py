"""Switches Paddle's Transformer stacks, and PaddleNLP's `generate`, to the fused ops and back."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

from paddle import nn

from ..base import _checks
from ..engine._interruption import from_handler
from ..engine._library import load_ops_preferring
from ..families._registry import PADDLE_FAMILIES
from ..weights._formats import PRECISIONS
from ..weights._layer_weights import LayerWeights
from ._fused_stacks import (
    FusedDecoder,
    FusedDecoderLayer,
    FusedEncoder,
    FusedEncoderLayer,
    FusedStack,
)
from ._plain import HookError, plain_class
from .pretrained._generate import can_fuse_generate, fuse_generate, restore_generate

_L = TypeVar("_L", bound=nn.Layer | Sequence[nn.Layer])

_FUSED = {
    nn.TransformerDecoder: FusedDecoder,
    nn.TransformerDecoderLayer: FusedDecoderLayer,
    nn.TransformerEncoder: FusedEncoder,
    nn.TransformerEncoderLayer: FusedEncoderLayer,
}
_STACKS = (nn.TransformerDecoder, nn.TransformerEncoder)
_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


@functools.cache
def _fused_class(plain: type) -> type:
    """Returns the class for a swapped layer. A user's subclass keeps its own methods in it."""
    if plain in _FUSED:
        return _FUSED[plain]
    (fused,) = (fused for kind, fused in _FUSED.items() if issubclass(plain, kind))
    members = {"_plain_class": plain, "__reduce_ex__": _reduce}
    return type(f"Fused{plain.__name__}", (fused, plain), members)


def _new_instance(plain: type) -> FusedStack:
    return object.__new__(_fused_class(plain))


def _reduce(layer: FusedStack, protocol: int) -> tuple[object, ...]:
    """Pickle imports a class by its name, which fails for those that `_fused_class` makes."""
    return _new_instance, (layer._plain_class,), layer.__getstate__()


def _roots(given: object) -> Sequence[nn.Layer]:
    """A list or tuple of layers counts as a model that holds them."""
    roots: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for i, root in enumerate(roots):
        if not isinstance(root, nn.Layer):
            name = f"entry {i} of the list" if roots is given else "the model"
            raise TypeError(f"{name} is a {type(root).__name__}; it must be a paddle.nn.Layer")
    return roots


def _outermost(given: object, kinds: tuple[type, ...]) -> Iterator[nn.Layer]:
    for layer in _roots(given):
        if isinstance(layer, kinds):
            yield layer
        else:
            yield from _outermost(list(layer.children()), kinds)


def _path(part: nn.Layer, given: object) -> str:
    root = given if isinstance(given, nn.Layer) else nn.LayerList(_roots(given))
    return next(f"the part {name}" for name, each in root.named_sublayers() if each is part)


def _set_class(layer: nn.Layer, kind: type) -> None:
    object.__setattr__(layer, "__class__", kind)
    # A graph that to_static made of the old forward would go on being run.
    if layer._original_funcs.pop("forward", None):
        vars(layer).pop("forward", None)


def _fused_copy(layer: nn.Layer, precision: str | None, library: str | None) -> FusedStack:
    """Returns a swapped layer that shares the parts of `layer`, which stays as it is."""
    fused = cast(FusedStack, object.__new__(type(layer)))
    hooked = layer._forward_pre_hooks or layer._forward_post_hooks
    for key, value in vars(layer).items():
        # Tables with hooks are shared, so that a hook's handle removes the hook from both layers.
        own = isinstance(value, dict | set) and not (hooked and key.startswith("_forward_"))
        fused.__dict__[key] = copy.copy(value) if own else value
    _set_class(fused, _fused_class(plain_class(layer)))
    fused._weights = LayerWeights(precision)
    with contextlib.suppress(HookError):  # A hook may be removed later, so it is no error.
        fused._sync_weights()
    load_ops_preferring(library)
    return fused


def _switch(copies: dict[nn.Layer, FusedStack]) -> None:
    """Swaps each layer in place. All the copies exist by now, so none can be refused halfway."""
    for layer, fused in copies.items():
        _set_class(layer, type(fused))
        layer._weights = fused._weights


def _switch_back(layer: nn.Layer) -> None:
    if isinstance(layer, FusedStack):
        _set_class(layer, plain_class(layer))
        for name in ("_weights", "_warned"):
            vars(layer).pop(name, None)


def accelerate(layer: _L, precision: str | None = None) -> _L:
    """Runs a Transformer stack, or a layer of one, as one op whenever it is in eval mode.

    Given a stack or a layer, it returns a new one with the same parameters, `forward`, `gen_cache`
    and state keys. Given a model or a list, it switches those within it, and returns its argument.
    A PaddleNLP or PaddleFormers model's whole `generate` then runs as one op too.

    precision: None reads the parameters in place or, for `generate`, from copies that lose no bit.
        With one of `load`'s precisions, the op reads packed copies. Copies follow the parameters.
    """
    _checks.choice("precision", precision, [None, *PRECISIONS])
    if isinstance(layer, tuple(_FUSED)):
        return cast(_L, _fused_copy(cast(nn.Layer, layer), precision, None))
    stacks = list(_outermost(layer, _STACKS))
    parts = (part for root in _roots(layer) for part in root.sublayers(include_self=True))
    generators = list(filter(can_fuse_generate, parts))
    # Their generate needs no swapped stack, so one that is refused is simply left as it is.
    optional = {part for model in generators for part in model.sublayers()}
    copies = {}
    for stack in stacks:
        try:
            copies[stack] = _fused_copy(stack, precision, None)
        except (TypeError, ValueError) as error:
            if from_handler(error) or stack not in optional:
                raise
    # A model often keeps the layer that its stack was cloned from, which is that stack's first.
    in_stacks = {part for stack in stacks for part in stack.sublayers(include_self=True)}
    for single in _outermost(layer, tuple(_FUSED)):
        try:
            if single not in in_stacks:
                copies[single] = _fused_copy(single, precision, None)
        except (TypeError, ValueError) as error:
            if from_handler(error):
                raise
            message = f"{_path(single, layer)} cannot be swapped, since {error}"
            if not (stacks or generators):
                raise type(error)(message) from None
            warnings.warn(message, stacklevel=2)
    if not (copies or generators):
        raise ValueError(
            f"the {type(layer).__name__} holds no paddle.nn.TransformerDecoder or "
            "TransformerEncoder, no layer of one, and no PaddleNLP or PaddleFormers model that "
            f"generates and is one of {', '.join(sorted(PADDLE_FAMILIES))}, so there is nothing to "
            "accelerate"
        )
    for model in generators:
        fuse_generate(model, precision)
    _switch(copies)
    return layer


def restore(layer: _L) -> _L:
    """Undoes `accelerate`, in place, for a stack, a layer, a model or a list, and returns it."""
    for root in _roots(layer):
        for part in root.sublayers(include_self=True):
            _switch_back(part)
            restore_generate(part)
    return layer


def enable_fast_encoder(self: _L, use_fp16: bool = False, encoder_lib: str | None = None) -> _L:
    """Switches each TransformerEncoder and TransformerEncoderLayer in a layer, and returns it.

    `use_fp16` gives the op float16 copies of the matrices; the parameters stay as they are.
    """
    precision, encoders = "float16" if use_fp16 else None, _outermost(self, _ENCODERS)
    _switch({layer: _fused_copy(layer, precision, encoder_lib) for layer in encoders})
    return self


def disable_fast_encoder(self: _L) -> _L:
    """Undoes `enable_fast_encoder`, and returns the layer."""
    for layer in _outermost(self, _ENCODERS):
        _switch_back(layer)
    return self
